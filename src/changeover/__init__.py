"""Move a sharded trainer's weights into a sharded inference engine."""
