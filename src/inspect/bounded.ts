// Collections whose memory does not grow with the number of keys.

/** The `size` items that score highest. */
export class Top<Item> {
  seen = 0;
  private items: Item[] = [];
  private floor = -Infinity;

  constructor(
    private readonly size: number,
    private readonly scoreOf: (item: Item) => number,
  ) {}

  add(item: Item): void {
    this.seen++;
    if (this.scoreOf(item) > this.floor && this.items.push(item) >= this.size * 2) {
      this.floor = this.scoreOf(this.sorted().at(-1)!);
    }
  }

  sorted(): Item[] {
    return (this.items = this.items.sort((a, b) => this.scoreOf(b) - this.scoreOf(a)).slice(0, this.size));
  }
}

/** A map that drops its lighter half when it is full. */
export class HeavyMap<Key, Value> extends Map<Key, Value> {
  hasDropped = false;

  constructor(
    private readonly limit: number,
    private readonly weightOf: (value: Value) => number,
  ) {
    super();
  }

  obtain(key: Key, create: () => Value): Value {
    let value = this.get(key);
    if (value === undefined) {
      if (this.size >= this.limit) this.halve();
      this.set(key, (value = create()));
    }
    return value;
  }

  private halve(): void {
    const lightest = [...this].sort((a, b) => this.weightOf(a[1]) - this.weightOf(b[1]));
    for (const [key] of lightest.slice(0, this.size / 2)) this.delete(key);
    this.hasDropped = true;
  }
}
