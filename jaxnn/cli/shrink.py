"""`jaxnn shrink`."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

from jaxnn.cli import arguments
from jaxnn.cli.destination import destination
from jaxnn.cli.models import described
from jaxnn.cli.process import keep_only_slow_programs, silence_orbax, use_a_device_for_each_core
from jaxnn.errors import printable
from jaxnn.files import files_of, load
from jaxnn.loaders.atomic import write_together
from jaxnn.shrinking import shrink as library
from jaxnn.shrinking.result import Shrinking
from jaxnn.shrinking.verdict import NoFitError
from jaxnn.tasks.finetuning.plan import DIGEST_LENGTH
from jaxnn.training.distillation import BATCH_SIZE


def shrink(args: arguments.Shrink) -> None:
    use_a_device_for_each_core(BATCH_SIZE)
    keep_only_slow_programs()
    silence_orbax()
    net, plot = described(load(args.model), args), Path(f"{args.output}.shrink.svg")
    names = "max_bytes max_ms max_ram max_drop val size keep_size io_type epochs minutes seed"
    options = {name: getattr(args, name) for name in names.split()}
    checkpoints = Path(f"{args.output}.checkpoints")
    with destination(net, args.output):
        try:
            result = library.shrink(net, args.data, args.output, checkpoints=checkpoints, **options)
            write_together({plot: [result.plot().encode()]})
            if result.is_complete:  # Runs on other data, or with other options, are outdated.
                for stale in checkpoints.glob(library.PREFIX + "[0-9a-f]" * DIGEST_LENGTH + "/"):
                    shutil.rmtree(stale)
        except NoFitError as error:
            print(_text(error.result, args))
            raise
        finally:
            with suppress(OSError):  # It holds something.
                checkpoints.rmdir()
    print(_text(result, args))
    if not args.as_json:
        print(f"saved {', '.join(map(printable, [*files_of(args.output), plot]))}")


def _text(result: Shrinking, args: arguments.Shrink) -> str:
    return json.dumps(result.as_json(), indent=2) if args.as_json else f"\n{result}"
