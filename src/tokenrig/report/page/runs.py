"""A run as the page sees it."""

from dataclasses import dataclass

from tokenrig.analysis.distribution import Figures
from tokenrig.record.model import Manifest
from tokenrig.record.reader import StoredRun
from tokenrig.wording import load_label

LATENCIES = {
    "ttft_ms": ("TTFT", "Time to first token"),
    "tpot_ms": ("TPOT", "Time per output token"),
    "itl_ms": ("ITL", "Gaps between tokens"),
    "e2e_ms": ("e2e", "End-to-end time"),
}


@dataclass
class Shown:
    label: str
    stored: StoredRun
    manifest: Manifest
    summary: Figures
    group: str  # its label, or its side of a comparison
    color: str
    alone: bool  # the only run on its page

    @property
    def stages(self) -> list[Figures]:
        stages: list[Figures] = self.summary["stages"]
        return stages

    def name(self, text: str) -> str:
        return text if self.alone else f"{self.label}: {text}"

    def stage_name(self, index: int) -> str:
        return self.name(f"{index + 1}. {load_label(self.stages[index]['load'])}")

    def passed(self, index: int) -> bool | None:
        """None where no verdict was asked for, or none could be given."""
        if search := self.summary.get("search"):
            outcomes = [trial["passed"] for trial in search["trials"][index : index + 1]]
        else:
            outcomes = [check["passed"] for check in self.stages[index]["checks"]]
        return False if False in outcomes else True if outcomes and all(outcomes) else None

    def telling_stage(self) -> int | None:
        """The lowest load that failed, or else the highest load."""
        order = sorted(range(len(self.stages)), key=lambda index: offered(self.stages[index]))
        return next((index for index in order if self.passed(index) is False), order[-1] if order else None)

    def best_stage(self) -> int | None:
        """A search's answer; else the most throughput, among the soundest stages that there are."""
        stages = self.stages
        if search := self.summary.get("search"):
            answer = (search["highest_passing"], True)
            found = [n for n, trial in enumerate(search["trials"]) if (trial["value"], trial["passed"]) == answer]
            return found[-1] if found else None

        def merit(index: int) -> tuple[bool, bool, bool, float]:
            stage = stages[index]
            speed = stage["output_tokens_per_s"] or stage["requests_per_s"] or 0
            return stage["valid"], stage["complete"], self.passed(index) is not False, speed

        return max((n for n, s in enumerate(stages) if s["requests"]["succeeded"]), key=merit, default=None)


def offered(stage: Figures) -> tuple[float, ...]:
    """The stage's load in a form that sorts."""
    return tuple(stage["load"].values())
