"""The line charts that a report may have, and what it says about each."""

from collections.abc import Iterable
from typing import NamedTuple

_SHARE = (0.0, 1.0)
_NOT_NEGATIVE = (0.0, None)


class MetricChart(NamedTuple):
    """The description of one line chart, which is drawn if any run has its metric."""

    metric: str
    title: str
    hint: str = ""
    """A line on how to read it."""
    bounds: tuple[float | None, float | None] = (None, None)
    """The least and greatest values to show. An interval over seeds may reach beyond them."""
    band: str = ""
    """The metric that is shaded on either side of the line."""
    limit: str = ""
    """The metric for the most that the masks allow, which is drawn dashed."""


RETURN_CHARTS = [
    MetricChart(
        "return",
        "Return in training",
        "With exploration, and summed over a team. A single run's band is one standard deviation "
        "over episodes.",
        band="return_std",
    ),
    MetricChart(
        "eval/return",
        "Return in evaluation",
        "As the policy acts by default, on the same episodes each time. In a game, the payoff "
        "against the opponent.",
    ),
    MetricChart("eval/wins", "Share of games won", "Against the evaluation's opponent.", _SHARE),
    MetricChart("eval/losses", "Share of games lost", "The rest are wins and draws.", _SHARE),
    MetricChart(
        "eval/exploitability",
        "Exploitability",
        "What a best response gains. 0 is an equilibrium.",
        _NOT_NEGATIVE,
    ),
    MetricChart("eval/lead", "Lead over the best so far", "In payoff, against earlier policies."),
    MetricChart("length", "Episode length", "In steps, during training.", _NOT_NEGATIVE),
]
MASK_CHARTS = [
    MetricChart("entropy", "Entropy", "In nats.", limit="max_entropy"),
    MetricChart(
        "forced_share",
        "Share of forced moves",
        "Decisions with one legal action teach nothing.",
        _SHARE,
    ),
    MetricChart(
        "legal_share", "Share of actions that are legal", "Averaged over decisions.", _SHARE
    ),
]
UPDATE_CHARTS = [
    MetricChart("policy_loss", "Policy loss", "On the training data."),
    MetricChart(
        "validation/policy_loss",
        "Policy loss on held-out episodes",
        "It rises once a log is memorised.",
    ),
    MetricChart(
        "average/policy_loss",
        "Loss of the average policy",
        "That is the one that is saved. The other losses are of the policy that it imitates.",
    ),
    MetricChart("value_loss", "Value loss", "In scaled returns.", _NOT_NEGATIVE),
    MetricChart(
        "validation/value_loss",
        "Value loss on held-out episodes",
        "In scaled returns.",
        _NOT_NEGATIVE,
    ),
    MetricChart(
        "central/value_loss",
        "Value loss of the central critic",
        "In scaled returns.",
        _NOT_NEGATIVE,
    ),
    MetricChart("q", "Mean Q-value", "It should level off near the discounted return."),
    MetricChart(
        "td_loss", "Temporal-difference loss", "In units of the temperature.", _NOT_NEGATIVE
    ),
    MetricChart(
        "validation/td_loss",
        "Temporal-difference loss on held-out episodes",
        "In units of the temperature.",
        _NOT_NEGATIVE,
    ),
    MetricChart("log_likelihood", "Log-likelihood", "Of the actions that were learnt from."),
    MetricChart(
        "validation/log_likelihood",
        "Log-likelihood on held-out episodes",
        "It falls once a log is memorised.",
    ),
    MetricChart("epsilon", "Share of random actions", "While collecting.", _SHARE),
    MetricChart("buffer", "Size of the replay buffer", "In states.", _NOT_NEGATIVE),
    MetricChart("kl", "KL divergence", "How far each update moves the policy.", _NOT_NEGATIVE),
    MetricChart(
        "init_kl", "KL divergence from the first policy", "While fine-tuning.", _NOT_NEGATIVE
    ),
    MetricChart(
        "explained_variance",
        "Explained variance",
        "1 is a perfect critic, 0 no better than a constant. Cut off at -1.",
        (-1.0, 1.0),
    ),
    MetricChart(
        "central/explained_variance",
        "Explained variance of the central critic",
        "Cut off at -1.",
        (-1.0, 1.0),
    ),
    MetricChart("steps_per_second", "Steps a second", "Without evaluation.", _NOT_NEGATIVE),
]


def custom_charts(metrics: Iterable[str]) -> list[MetricChart]:
    return [
        MetricChart(metric, metric.replace("custom/", "", 1))
        for metric in metrics
        if metric.startswith(("custom/", "eval/custom/"))
    ]


def limit_charts(metrics: Iterable[str]) -> list[MetricChart]:
    hints = {"mean": "The cost in the latest greedy episodes.", "multiplier": "In units of reward."}
    return [
        MetricChart(metric, metric.removeprefix("limit/"), hints.get(metric.rpartition("/")[2], ""))
        for metric in metrics
        if metric.startswith("limit/")
    ]


def policy_charts(metrics: Iterable[str]) -> list[MetricChart]:
    """Describe the return and the entropy of each policy of a team."""
    charts = []
    for metric in metrics:
        if not metric.startswith("policy/"):
            continue
        policy, _, name = metric.removeprefix("policy/").rpartition("/")
        if name == "return":
            charts.append(MetricChart(metric, f"{policy}: return", "The mean for one agent."))
        elif name == "entropy":
            limit = f"policy/{policy}/max_entropy"
            charts.append(MetricChart(metric, f"{policy}: entropy", "In nats.", limit=limit))
    return charts
