"""An environment: open somebody's locker. Only a tool tells its code, which the row has and the prompt has not."""


class Lockers:
    def reset(self, owner: str, code: int, **_: object) -> None:
        self._owner = owner
        self._code = code
        self._tries: list[int] = []

    def find_code(self, owner: str) -> int:
        """Look up a locker's code.

        Args:
            owner: Whose locker it is.
        """
        if owner != self._owner:
            raise LookupError("no such owner")
        return self._code

    def unlock(self, code: int) -> str:
        """Open the locker.

        Args:
            code: Its code.
        """
        self._tries.append(code)
        return "open" if code == self._code else "wrong code"

    def get_reward(self) -> float:
        """1 if the first try opened it."""
        return float(self._tries[:1] == [self._code])
