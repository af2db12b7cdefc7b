from itertools import combinations

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from dtypesweep.backends.cpu.host import HostBackend
from dtypesweep.report import plots
from tests.helpers import MAMBA, QUICK

LINEAR = "--op", "linear", "--shape", "256x512", "--tokens", "1,16", "--repeats", 1


@pytest.mark.parametrize(
    ("arguments", "labels"),
    [
        (("--backend", "cpu"), 15),
        (("--model", MAMBA, *QUICK, "--dtype", "all,extended", "--max-kl", 0.01), 30),
        (("sensitivity", "--model", MAMBA, *QUICK), 9),
        (("bench", "--backend", "cpu", *LINEAR), 68),
    ],
)
def test_labels_are_inside_and_apart(cli, monkeypatch, tmp_path, arguments, labels):
    monkeypatch.setattr(HostBackend, "flush_bytes", 1 << 16)
    figures, draw = [], plots.draw
    monkeypatch.setattr(plots, "draw", lambda report: figures.append(draw(report)) or figures[0])
    assert cli(*arguments, "--plot", tmp_path / "p.png").code == 0
    assert (tmp_path / "p.png").read_bytes().startswith(b"\x89PNG")

    canvas = FigureCanvasAgg(figures[0])
    canvas.draw()
    texts = [text for axes in figures[0].axes for text in axes.texts]
    boxes = [Text.get_window_extent(text, canvas.get_renderer()) for text in texts]
    assert len(boxes) >= labels
    assert not [pair for pair in combinations(boxes, 2) if pair[0].overlaps(pair[1])]
    assert all(figures[0].bbox.contains(box.x1, box.y1) for box in boxes)


def test_svg(cli, tmp_path):
    assert cli("--backend", "cpu", "--dtype", "int4", "--plot", tmp_path / "p.svg").code == 0
    assert "<svg" in (tmp_path / "p.svg").read_text()
