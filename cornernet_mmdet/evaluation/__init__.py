"""Model evaluation: COCO AP, error analysis, label error detection and the HTML report."""
