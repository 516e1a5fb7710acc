"""`lobcod-sed detect`"""

import contextlib
import logging
import signal
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from sed.errors import InputError, NoUsableAudio
from sed.events import Event
from sed.files import exists, is_directory
from sed.folders import SUFFIXES, each_usable, find_audio
from sed.interface import SoundDetector
from sed.outputs import OutputWriter
from sed.result_table import ResultTable
from sed.runs import CHECKPOINT, MODEL, PLAN, Run
from sed.tables import format_label_track

log = logging.getLogger(__name__)


def main(
    run: Path,
    audio: Sequence[Path],
    out: Path,
    *,
    plot: Path | None = None,
    audacity: Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    device: str = "auto",
) -> None:
    if is_directory(out) or out.suffix.lower() in SUFFIXES or out.name in (PLAN, MODEL, CHECKPOINT):
        raise InputError(f"--out is {out}; expected the name of a table, such as events.tsv")
    detector, files = SoundDetector(run, device), find_audio(audio)
    writer = OutputWriter([*files.values(), *Run(run).list_essential_files()], overwrite)
    table = ResultTable(out, writer, Run(run).compute_checksum(), files)
    if resume:
        table.load_rows()
    finished = set(filter(table.has_rows, files))

    def list_exports(directory: Path | None, suffix: str) -> dict[str, Path]:
        """The files to write. Those that a finished recording has are left alone, as they may have been corrected."""
        paths = {name: directory / f"{name}{suffix}" for name in files} if directory is not None else {}
        return {name: path for name, path in paths.items() if name not in finished or not exists(path)}

    plots, tracks = list_exports(plot, ".png"), list_exports(audacity, ".txt")
    writer.check_paths([out, *plots.values(), *tracks.values()])
    pending = {name: path for name, path in files.items() if name not in finished or name in plots or name in tracks}
    if finished:
        log.info("%d of %d files are already in %s", len(finished), len(files), out)

    def detect_file(name: str, path: Path) -> list[Event]:
        if name in plots:
            try:
                with writer.stage_file(plots[name]) as staged_path:
                    return detector.plot(path, out=staged_path, title=name)
            except OSError as error:  # The events matter more.
                log.warning("no plot for %s: %s", name, error)
        return detector.detect(path)

    try:
        with _interrupt_on_sigterm():
            for name, events in each_usable(pending, detect_file, "detecting"):
                if name in tracks:
                    writer.write_file(tracks[name], format_label_track(events))
                table.add_rows(name, events)
    except NoUsableAudio as error:
        if not finished:
            raise
        log.warning("skipped: %s", error)  # Only the files that the earlier command skipped were left.
    except (KeyboardInterrupt, OSError):
        log.info("to continue after the files that are finished, repeat the command with --resume")
        raise
    finally:
        table.save_rows()
    event_counts = table.get_event_counts()
    log.info("wrote %d events in %d files to %s", sum(event_counts), len(event_counts), out)


@contextlib.contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
