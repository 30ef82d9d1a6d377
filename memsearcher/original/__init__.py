"""What belongs to the authors' release: its prompts, its checkpoint format and its reported results."""
