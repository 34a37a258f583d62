"""What is known about calls past the limits."""

from bigsafe.evidence.lookup import EvidenceMatch, look_up_evidence

__all__ = ["EvidenceMatch", "look_up_evidence"]
