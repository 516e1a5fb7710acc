"""`lobcod-sed evaluate`"""

import json
from pathlib import Path

from sed.metrics import score
from sed.tables import read_events


def main(reference: Path, estimate: Path, *, as_json: bool = False) -> None:
    scores = score(read_events(reference), read_events(estimate))
    print(json.dumps(scores.as_dict(), indent=2) if as_json else scores.as_table())
