"""A tool. Its signature and its docstring are what the model is told.

memsearcher ask "QUESTION" --model MODEL --retriever INDEX --tool examples/calculator.py:calculator
"""

import ast
import operator

from memsearcher import BadCall

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def calculator(expression: str) -> str:
    """Works out arithmetic with + - * / and brackets, such as (1969 - 1903) / 2."""
    try:
        return f"{_value(ast.parse(expression.strip(), mode='eval').body):.15g}"
    except ZeroDivisionError:
        raise BadCall("that divides by zero") from None  # The model is shown this. Any other error would stop the run.
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        raise BadCall("the expression may hold only numbers, + - * / and brackets") from None


def _value(node: ast.expr) -> float:
    """Not by `eval`: the text is the model's, and a passage may have dictated it."""
    match node:
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in _OPERATORS:
            return _OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError
