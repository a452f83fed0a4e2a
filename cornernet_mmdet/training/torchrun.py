"""A wrapper of torchrun that gives the ranks time to save on a signal. As a script, it takes torchrun's arguments."""

import os
import sys

from torch.distributed import run
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from ..utils.errors import SignalExit
from ..utils.logging import handle_cli_errors


def run_ranks(arguments: list[str]) -> None:
    """Call torchrun with ``arguments``. Raise ``SignalExit`` on a signal, and ``ChildProcessError`` if a rank fails."""
    os.environ.setdefault('TORCH_ELASTIC_SHUTDOWN_TIMEOUT', '120')
    try:
        run.main(arguments)
    except SignalException as error:
        raise SignalExit(128 + error.sigval) from None
    except ChildFailedError as error:
        rank, failure = error.get_first_failure()
        cause = f'was ended by {failure.signal_name()}' if failure.exitcode < 0 else 'failed; its message is above'
        raise ChildProcessError(f'Rank {rank} {cause}.') from None


if __name__ == '__main__':
    with handle_cli_errors():
        run_ranks(sys.argv[1:])
