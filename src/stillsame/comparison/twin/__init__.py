"""Judges a side that cannot be widened, by a twin: the reference with that side's weights and rounding.

`twin.py` measures the noise that is due, and `search.py` looks below it for the slips of `slips.py`.
`black_box.py` does both for `compare`.
"""

from stillsame.comparison.twin.judgement import Judgement, judge_by_twin
from stillsame.comparison.twin.observation import Observation
from stillsame.comparison.twin.reference import Reference
from stillsame.comparison.twin.twin import Twin

__all__ = ["Judgement", "Observation", "Reference", "Twin", "judge_by_twin"]
