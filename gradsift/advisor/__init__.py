"""Records in; findings, a cost model, a recommendation and a comparison out. Pure."""

from gradsift.advisor.comparison.runs import Comparison, compare
from gradsift.advisor.recommendation.choice import Recommendation, recommend
from gradsift.advisor.summary import Report, report

__all__ = ["Comparison", "Recommendation", "Report", "compare", "recommend", "report"]
