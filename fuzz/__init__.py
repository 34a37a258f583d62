"""Differential fuzzers: a call under a lowered limit is compared with the same call unguarded."""
