"""Running an agent over question files and scoring it."""
