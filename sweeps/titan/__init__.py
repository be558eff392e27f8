"""torchtitan's own trainer on several ranks, against one rank."""
