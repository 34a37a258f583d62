"""A dictionary that is cleared when it is full. Lookups cost what a plain dictionary's do."""


class BoundedCache[Key, Value](dict[Key, Value]):
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity

    def __setitem__(self, key: Key, value: Value) -> None:
        if len(self) >= self._capacity and key not in self:
            self.clear()
        super().__setitem__(key, value)
