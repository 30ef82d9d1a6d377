"""Reading questions and corpora, and generating the demo world."""
