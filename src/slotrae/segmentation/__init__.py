"""Mask refinement and geometry, the grouping of slots into objects, and the conversion of prompts to masks."""
