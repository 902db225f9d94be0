"""A second device for a model: a real one where the machine has it, else a simulated GPU."""
