"""Tracking the training images that also occur in the val or test split."""

from dataclasses import dataclass

# A split that duplicates at least this fraction of the training images counts as a copy of train.
_MIN_REPEATED_FRACTION = 0.9


@dataclass(frozen=True)
class SplitLeakage:
    """The duplicates between train and each of val and test."""

    train_image_count: int
    duplicates_by_split: dict[str, dict[str, str]]  # 'val' or 'test' -> training image -> its duplicate in that split

    def is_copy_of_train(self, split: str) -> bool:
        """Return whether ``split`` repeats nearly all training images, so that it cannot be used for scoring."""
        return len(self.duplicates_by_split[split]) >= max(_MIN_REPEATED_FRACTION * self.train_image_count, 1)

    def is_leaked(self, train_path: str) -> bool:
        """Return whether a training image must be excluded because it occurs in a split that is scored."""
        return any(
            train_path in duplicates and not self.is_copy_of_train(split)
            for split, duplicates in self.duplicates_by_split.items()
        )
