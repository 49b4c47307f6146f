"""Operations that several importers spell out in the graph's operators in the same way."""
