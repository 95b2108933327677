from pathlib import Path

import pytest
from PIL import Image, ImageSequence

from tests.helpers import each_script, edited, minatar, train
from tools.watch import Options, watch


def different_frames(folder):
    return len({frame.convert("RGB").tobytes() for frame in ImageSequence.Iterator(Image.open(folder / "agent.gif"))})


@each_script()
def test_watch_shows_the_saved_network_playing(script, monkeypatch):
    folder, act, biases = train(script, game="seaquest", total_timesteps=24, eval_steps=0), script.act, []
    monkeypatch.setattr(script, "act", lambda net, *rest: biases.append(net.output.bias) or act(net, *rest))
    watch(Options(folder, steps=40))
    assert different_frames(folder) > 2 and biases[0].any()  # an untrained network's biases are zero


def test_a_copys_run_plays_only_with_the_file_that_the_user_names(monkeypatch):
    folder = train(edited("mine.py", ("    seed: int = 1", "    tilt: float = 0.5\n    seed: int = 1")))
    monkeypatch.syspath_prepend(".")
    with pytest.raises(SystemExit, match="a run of mine.py. Give that file with --script"):
        watch(Options(folder))
    with pytest.raises(SystemExit, match="does not fit dqn_sn_minatar.py.*tilt"):
        watch(Options(folder, script=Path(minatar.__file__)))
    watch(Options(folder, script=Path("mine.py")))
    assert different_frames(folder) > 2


def test_watch_refuses_a_folder_without_a_model():
    (train(minatar) / "model.pt").unlink()
    with pytest.raises(SystemExit, match="no trained agent.*model.pt"):
        watch(Options(Path("run")))
