"""grpo-doctor: proves each weight bridge on the hardware at hand."""
