"""Published figures that scores are measured against."""

import csv
from pathlib import Path

from tools.scripts import ADAM, RMSPROP

# Each game's (random, best) score. MinAtar: Table 3 of the paper.
MINATAR_SCORES = {
    "asterix": (0.49, 78.90),
    "breakout": (0.52, 122.88),
    "seaquest": (0.09, 93.91),
    "space_invaders": (2.86, 360.92),
}
# Atari: random and human scores with no-op starts, as DeepMind's DQN Zoo (github.com/google-deepmind/dqn_zoo) has them.
ATARI_SCORES = {
    row["game"]: (float(row["random"]), float(row["human"]))
    for row in csv.DictReader(Path(__file__).with_name("atari_reference_scores.csv").read_text().splitlines())
}

MINATAR_GAMES = list(MINATAR_SCORES)
TABLE_8_GAMES = [game for game in ATARI_SCORES if game not in ("defender", "surround", "video_pinball")]

# The paper's mean and median Human Normalised Score, by script and method.
TABLE_8 = {
    (RMSPROP, "baseline"): (357.36, 102.94),
    (RMSPROP, "SN[-2]"): (375.37, 105.19),
    (ADAM, "baseline"): (358.45, 119.45),
    (ADAM, "SN[-2]"): (719.95, 178.18),
}
# The paper's Spearman correlation of Jacobian norm and best score.
TABLE_5 = {"asterix": -0.129, "breakout": -0.199, "seaquest": -0.151, "space_invaders": -0.453}
