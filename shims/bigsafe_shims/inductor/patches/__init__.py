"""The patches of Inductor, one module for each kind of overflow."""
