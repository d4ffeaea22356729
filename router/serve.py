"""`kvroute serve`. It imports little until its flags are read, so that help and errors come at once."""

import gc
import logging

from replica.command.logs import start_logging
from replica.command.options import parse
from router.compat import translate
from router.settings import Settings

log = logging.getLogger(__name__)


def main(argv: list[str], prog: str) -> None:
    argv, remarks = translate(argv)
    settings = parse(Settings, argv, prog)
    start_logging(settings)
    for remark in remarks:
        log.warning(remark)
    gc.disable()  # until the imports are done
    from router.process import run

    run(settings)
