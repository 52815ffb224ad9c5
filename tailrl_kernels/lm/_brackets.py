"""Finds where a bracket, a tag or a marker closes."""

_BRACKETS = {"}": "{", "]": "[", ")": "("}


def closing_position(text: str, closing: str) -> int | None:
    """Returns where `closing` stands in the text that follows its opening, or None if nowhere.

    Brackets nest, and a brace after a backslash is none.
    """
    right = closing[0]
    left = _BRACKETS.get(right)
    depth = 0
    is_escaped = False
    for position, character in enumerate(text):
        if not is_escaped:
            if depth == 0 and text.startswith(closing, position):
                return position
            if left is not None:
                depth = max(depth + (character == left) - (character == right), 0)
        is_escaped = right == "}" and character == "\\" and not is_escaped
    return None
