"""Records steps and phases, and hands them to the agent."""
