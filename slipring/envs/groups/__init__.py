"""Single and vector environments behind one protocol, with all that they return checked."""
