"""Holds each row of the results against its targets."""

import statistics
from typing import NamedTuple

from ._measures import BASELINE, LLAMA_CPP, OURS, RIVALS, STOCK, Row

_CALL_STEPS = {"call_4": 1.4, "call_8": 2.3}


class Verdict(NamedTuple):
    measured: str
    target: str
    met: bool | None  # None: there is no target


def figure(value: float) -> str:
    """Three significant digits, or all of a larger number's."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def judge(row: Row) -> list[Verdict]:
    """One for each target that the row has the samples for."""
    medians = _Medians(row)
    match row.measure:
        case "prefill":
            return [*medians.or_share(3.3, 0.7), *medians.ratio(BASELINE, 1)]
        case "long_prefill":
            return medians.ratio(medians.fastest, 3)
        case "decode":
            return [*medians.or_share(2.1, 0.88), *medians.ratio(BASELINE, 1)]
        case "depth":
            return [*medians.or_share(3, 0.88), *medians.ratio(BASELINE, 1.2)]
        case "sequences":
            others = medians.ratio(medians.fastest, None) if medians.fastest != LLAMA_CPP else []
            return [*medians.ratio("one", 3), *medians.ratio(LLAMA_CPP, 2.5), *others]
        case "foreign_prefill" | "foreign_decode":
            return medians.ratio(STOCK, 2 if row.measure == "foreign_prefill" else 1.3)
        case "start":  # llama.cpp is a target only where loading outweighs starting Python
            limits = {LLAMA_CPP: 1 if row.details["large"] else None, STOCK: 0.1, BASELINE: 1}
            return [verdict for peer in limits for verdict in medians.ratio(peer, limits[peer], at_most=True)]
        case "memory" | "deep_memory":
            return [*medians.excess(LLAMA_CPP, 100, LLAMA_CPP), *medians.excess(BASELINE, 0, f"the {BASELINE}")]
        case "context":
            return medians.excess("short", 5, f"a context of {row.details['short']:,}")
        case "python":
            return [Verdict(f"{medians.ours:.2g}%", "under 3%", medians.ours < 3)]
        case call if call.startswith("call_"):
            return medians.ratio("one", _CALL_STEPS.get(call), at_most=True)
    wins = {"speculation_quote": 1.8, "draft_greedy": 1.4 if row.details.get("large") else 0.97}
    [(measured, target, met)], same = medians.ratio("plain", wins.get(row.measure, 0.97)), row.details["same_text"]
    return [
        Verdict(f"{measured}, {'the same' if same else 'different'} text", f"{target}, the same text", met and same)
    ]


class _Medians:
    def __init__(self, row: Row) -> None:
        self._details = row.details
        self._of = {name: statistics.median(samples) for name, samples in row.samples.items()}
        self.ours = self._of[OURS]
        self.fastest = max(RIVALS, key=lambda rival: self._of.get(rival, 0))

    def ratio(self, peer: str, target: float | None, *, at_most: bool = False) -> list[Verdict]:
        if peer not in self._of:
            return []
        times = self.ours / self._of[peer]
        own_figure = f" ({figure(self._of[peer])})" if peer in ("one", "plain") else ""  # these have no column
        measured = f"{times:.3g}x {peer}{own_figure}"
        if target is None:
            return [Verdict(measured, "none", None)]
        return [
            Verdict(measured, f"{'at most ' * at_most}{target:g}x", times <= target if at_most else times >= target)
        ]

    def excess(self, peer: str, target: float, called: str) -> list[Verdict]:
        if peer not in self._of:
            return []
        more = self.ours - self._of[peer]
        return [Verdict(f"{more:+,.0f} MB on {called}", f"at most +{target:g} MB", more <= target)]

    def or_share(self, times: float, share: float) -> list[Verdict]:
        """Against the fastest rival, or else against what the machine can do at best."""
        if "products" in self._details:
            used, best, unit = self._details["products"], self._details["peak_billion_products"], "billion products/s"
        else:
            used, best, unit = self._details["step_bytes"], self._details["read_gb_per_second"], "GB/s"
        used *= self.ours / 1e9
        note = f"{figure(used)} of {figure(best)} {unit} ({used / best:.0%})"
        return [
            Verdict(f"{measured}, {note}", f"{target} or {share:.0%}", met or used >= share * best)
            for measured, target, met in self.ratio(self.fastest, times)
        ]
