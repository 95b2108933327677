"""The report's figures. Each view draws nothing if the runs do not allow it."""

from collections.abc import Iterator
from typing import NamedTuple

from matplotlib.figure import Figure

from tools.agents import NETWORK, Agent, group
from tools.drawing import Line, backing, colour, curve_figure, finish, grid
from tools.scores import score_name
from tools.scripts import is_atari
from tools.tables import smoothness

MOST_PANELS = 16


class Picture(NamedTuple):
    name: str
    caption: str
    figure: Figure


Pictures = Iterator[Picture]


def lines(agents: list[Agent]) -> list[Line]:
    return [Line(agent, agent.method) for agent in agents]


def is_plain(agent: Agent) -> bool:
    return agent.method in ("baseline", f"SN{agent.layers}")


def with_most_games(agents: list[Agent]) -> list[Agent]:
    """The agents whose scores can be compared: those that share the largest set of games."""
    groups = group((agent.on(agent.scored_games) for agent in agents if agent.scored_games), lambda a: tuple(a.games))
    return groups[max(groups, key=lambda games: (len(games), len(groups[games])))] if groups else []


def highest(groups: dict[str, list[Agent]], most: int) -> tuple[dict[str, list[Agent]], str]:
    """The groups with the highest scores, in their given order, and a sentence that says so if any were dropped."""
    kept = sorted(groups, key=lambda name: -max(agent.score for agent in groups[name]))[:most]
    note = f" These are the {most} of {len(groups)} setups with the highest scores." if len(groups) > most else ""
    return {name: agents for name, agents in groups.items() if name in kept}, note


def across_games(name: str, title: str, panels: dict[str, list[Line]]) -> Pictures:
    """Normalised curves, each panel on the games that all of its agents have."""
    kept, note = highest({key: [line.agent for line in panel] for key, panel in panels.items()}, MOST_PANELS)
    drawn = {}
    for key, agents in kept.items():
        if games := sorted(set.intersection(*(set(agent.scored_games) for agent in agents))):
            drawn[key] = [Line(agent.on(games), label) for agent, label in panels[key]]
    if drawn:
        yield Picture(name, f"{title}.{note}", curve_figure(title, list(drawn.items())))


def overview(agents: list[Agent]) -> Pictures:
    for atari, suite in group(agents, lambda agent: is_atari(agent.script)).items():
        panels = {setup: lines(with_most_games(own)) for setup, own in group(suite, Agent.setup).items()}
        name = "across-atari" if atari else "across-minatar"
        yield from across_games(name, "Mean across games", {setup: panel for setup, panel in panels.items() if panel})


def by_game(agents: list[Agent], most: int) -> Pictures:
    """For each setup: returns (Figures 19, 20 and 22), effective rank (Figure 21) and radii (Figure 13)."""
    setups, note = highest(group(agents, Agent.setup), most)
    for number, (setup, own) in enumerate(setups.items(), start=1):
        games = sorted({game for agent in own for game in agent.games})
        panels = [("", lines([agent.on([game]) for agent in own if game in agent.games])) for game in games]
        figure = curve_figure(setup, panels, "mean_return", "mean return")
        yield Picture(f"returns-{number}", f"Returns by game: {setup}.{note}", figure)
        if all(agent.has("effective_rank") for agent in own):
            figure = curve_figure(setup, panels, "effective_rank", "effective rank")
            yield Picture(f"rank-{number}", f"Effective rank of the features (Figure 21): {setup}.{note}", figure)
        if layers := [layer for layer in range(-1, -7, -1) if all(agent.has(f"radius_{layer}") for agent in own)]:
            cells = [(layer, drawn) for layer in layers for _, drawn in panels[:4]]
            radii = [(f"layer {layer}", drawn) for layer, drawn in cells]
            figure = curve_figure(setup, radii, [f"radius_{layer}" for layer, _ in cells], "spectral radius ρ")
            caption = f"Radii of the raw weights (Figure 13), for up to four games: {setup}.{note}"
            yield Picture(f"radii-{number}", caption, figure)


def by_network(agents: list[Agent]) -> Pictures:
    plain = with_most_games([agent for agent in agents if is_plain(agent)])
    sized = [
        own for own in group(plain, lambda a: a.setup(without=NETWORK)).values() if len(group(own, Agent.setup)) > 1
    ]
    panels = {setup: lines(same) for own in sized for setup, same in group(own, Agent.setup).items()}
    yield from across_games("network-size", "By network size (Figures 11 and 12)", panels)


def by_regulariser(agents: list[Agent]) -> Pictures:
    panels = {}
    for setup, own in group(agents, Agent.setup).items():
        rivals = [
            agent for agent in own if (agent["batch_norm"] or agent["gradient_penalty"]) and not agent["sn_layers"]
        ]
        kinds = group(rivals, lambda agent: agent["gradient_penalty"])
        best = [max(with_most_games(same) or same, key=lambda agent: agent.score) for same in kinds.values()]
        if best:
            coefficients = [f"{a['gradient_penalty']} {a['penalty_coef']:g}" for a in best if a["gradient_penalty"]]
            panel = lines([agent for agent in own if agent.method in ("baseline", "SN[-2]")])
            panel += [Line(a, f"penalty {a['gradient_penalty']}" if a["gradient_penalty"] else a.method) for a in best]
            panels[f"{setup}\n{', '.join(coefficients)}".strip()] = panel
    yield from across_games("regularisers", "Regularisers, each at its best coefficient (Figure 16)", panels)


def by_lipschitz(agents: list[Agent]) -> Pictures:
    panels = {}
    for setup, own in group(agents, Agent.setup).items():
        baseline = [agent for agent in own if agent.method == "baseline"]
        for layers, relaxed in group((agent for agent in own if agent["lipschitz"]), lambda a: a.layers).items():
            panels[f"{setup}, layers {layers}"] = lines(baseline + relaxed)
    yield from across_games("lipschitz", "By Lipschitz constant λ (Figure 10)", panels)


def by_scheduler(agents: list[Agent]) -> Pictures:
    panels = {}
    for own in group(agents, lambda agent: agent.setup(without=("optimizer_eps",))).values():
        for (eps, layers), same in group(own, lambda agent: (agent["optimizer_eps"], agent.layers)).items():
            if any(agent["scheduler"] for agent in same):
                ratios = [(agent, agent["optimizer_eps"] / eps) for agent in own if agent.method == "baseline"]
                panel = [
                    Line(agent, "baseline" if ratio == 1 else f"baseline, ε × {ratio:g}") for agent, ratio in ratios
                ]
                compared = [agent for agent in same if agent["scheduler"] or agent.method == f"SN{layers}"]
                panel += [Line(a, a.method.replace(layers, "") if a["scheduler"] else a.method) for a in compared]
                panels[f"{same[0].setup()}, layers {layers}"] = panel
    yield from across_games("schedulers", "Spectral schedulers (Figure 18)", panels)


def by_optimiser(agents: list[Agent]) -> Pictures:
    """One dot for each agent, so that networks are never averaged."""
    plain = with_most_games([agent for agent in agents if is_plain(agent)])
    if len({agent["learning_rate"] for agent in plain}) < 2:
        return
    y_label, dots = score_name(plain[0].script), f"A dot is one agent's best score ({backing(plain)})."

    def title(agent: Agent) -> str:
        return "sgd" if agent["optimizer"] == "sgd" else f"{agent['optimizer']}, ε = {agent['optimizer_eps']:g}"

    cells = group(sorted(plain, key=lambda agent: (agent["optimizer"], agent["optimizer_eps"])), title)
    axes = grid(list(cells), "learning rate", y_label, shared=True)
    for panel, cell in zip(axes, cells.values(), strict=True):
        for method, same in group(cell, lambda agent: agent.method).items():
            rates, scores = [agent["learning_rate"] for agent in same], [agent.score for agent in same]
            panel.semilogx(rates, scores, "o", markersize=4, alpha=0.6, color=colour(same[0]), label=method)
    yield Picture("optimisers", dots, finish(axes, "Score by learning rate and ε (Figure 8)"))

    sn_scores = {agent.setup(): agent.score for agent in plain if agent.method == "SN[-2]"}
    if cells := group((agent for agent in plain if agent.setup() in sn_scores), lambda agent: agent["optimizer"]):
        axes = grid(list(cells), "setups, sorted by SN[-2]'s score", y_label, shared=True)
        for panel, cell in zip(axes, cells.values(), strict=True):
            places = {setup: i for i, setup in enumerate(sorted(group(cell, Agent.setup), key=sn_scores.__getitem__))}
            for method, same in group(cell, lambda agent: agent.method).items():
                x, scores = [places[agent.setup()] for agent in same], [agent.score for agent in same]
                panel.plot(x, scores, "o", markersize=3, alpha=0.6, color=colour(same[0]), label=method)
        yield Picture("sorted-settings", dots, finish(axes, "Optimiser settings, sorted (Figure 9)"))


def by_smoothness(agents: list[Agent], most: int) -> Pictures:
    plain = [agent for agent in agents if is_plain(agent) and agent.has("jacobian_norm")]
    setups, note = highest(group(plain, lambda agent: agent.setup(without=NETWORK)), most)
    for number, (setup, own) in enumerate(setups.items(), start=1):
        games = sorted({game for agent in own for game in agent.games})
        axes = grid(games, "Jacobian norm", "best mean return")
        for panel, game in zip(axes, games, strict=True):
            for agent in (agent for agent in own if game in agent.games):
                norms, scores = smoothness(agent, game).T
                panel.plot(norms, scores, "o", markersize=4, alpha=0.6, color=colour(agent), label=agent.method)
        caption = f"Smoothness and score (Figure 14). A dot is one run at its best evaluation.{note}"
        yield Picture(f"smoothness-{number}", caption, finish(axes, setup))


def pictures(agents: list[Agent], most: int) -> Pictures:
    minatar = [agent for agent in agents if not is_atari(agent.script)]
    yield from overview(agents)
    for view in (by_network, by_regulariser, by_lipschitz, by_scheduler, by_optimiser):
        yield from view(minatar)
    yield from by_smoothness(minatar, most)
    yield from by_game(agents, most)
