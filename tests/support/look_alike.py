"""A source file shaped like the authors', with model-written texts. It would stop any program that ran it."""

import hashlib

SYSTEM = 'Look things up with {"name": <tool>}, \nand box the result: \\boxed{}.'
USER = "[q] {question}\n\n[m] {memory}"
INSTRUCTION = "Now note what matters."

SOURCE = r'''
raise SystemExit("The importer ran this file.")

class MemSearcher():
    system_prompt = """An earlier draft with {{doubled}} braces."""

    system_prompt = """Look things up \
with {"name": <tool>}, \nand box the result: \\boxed{}."""

    user_prompt = """[q] {question}

[m] {memory}"""

    def cat_tool_results(self, so_far, calls, findings):
        joined = f"{so_far} before the loop"
        for call, found in zip(calls, findings):
            joined += f"<tool_response>{call}\n{found}\n</tool_response>\nNow note what matters."
        return f"{joined} after the loop"

class Another():
    system_prompt = "Not this one."
'''


def sha256(text):
    return hashlib.sha256(text.encode()).hexdigest()


TEXT_HASHES = {"system": sha256(SYSTEM), "user": sha256(USER), "memory_instruction": sha256(INSTRUCTION)}
