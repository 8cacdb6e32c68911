"""parelm beside each of its peers, in turns, on the same data and threads. Run it on an idle machine."""

import logging
import tempfile
from pathlib import Path

import command_speed
import step_speed
import time_to_loss
from targets import arguments, finish
from timing import Setting

CASES = {
    case.__name__: case
    for case in (
        *(time_to_loss.shakespeare, time_to_loss.wikitext),
        *(step_speed.vocabulary, step_speed.methods, step_speed.loop, step_speed.peak, step_speed.gpu),
        *(command_speed.generate, command_speed.prepare, command_speed.start, command_speed.growth),
    )
}


def main() -> None:
    args, rows = arguments(__doc__, "speed", list(CASES), rounds=3), []
    logging.getLogger("parelm").setLevel(logging.ERROR)
    print("| Work | Median ratio, and range | Target | | parelm against its peer |\n|---|--:|---|---|---|")
    for name in args.cases:
        with tempfile.TemporaryDirectory(prefix="parelm-") as scratch:
            for row in CASES[name](Setting(args.data, Path(scratch), args.rounds)):
                print(row, flush=True)
                rows.append(row)
    finish(*(row.met for row in rows))


if __name__ == "__main__":
    main()
