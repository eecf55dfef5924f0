"""`changeover grpo`: a small, real GRPO run on the public interface."""
