// Collections whose memory does not grow with the number of keys.

/** The `size` items that score highest. */
export class Top<Item> {
  /** How many items have been added, kept or not. */
  seen = 0;
  private items: Item[] = [];
  /** The lowest score among the best at the last sort. An item must beat it to be kept. */
  private floor = -Infinity;

  constructor(
    private readonly size: number,
    private readonly scoreOf: (item: Item) => number,
  ) {}

  add(item: Item): void {
    this.seen++;
    if (this.scoreOf(item) <= this.floor) return;
    this.items.push(item);
    // Sorting only when the list has doubled keeps the cost for each item low.
    if (this.items.length >= this.size * 2) this.floor = this.scoreOf(this.sorted().at(-1)!);
  }

  /** Highest first. */
  sorted(): Item[] {
    this.items.sort((a, b) => this.scoreOf(b) - this.scoreOf(a));
    this.items = this.items.slice(0, this.size);
    return this.items;
  }
}

/** A map of at most `limit` items. When it is full, it drops the half with the lowest weights. */
export class HeavyMap<Key, Value> extends Map<Key, Value> {
  hasDropped = false;

  constructor(
    private readonly limit: number,
    private readonly weightOf: (value: Value) => number,
  ) {
    super();
  }

  /** The key's value, which is created if there is none. */
  obtain(key: Key, create: () => Value): Value {
    let value = this.get(key);
    if (value === undefined) {
      if (this.size >= this.limit) this.halve();
      value = create();
      this.set(key, value);
    }
    return value;
  }

  private halve(): void {
    const lightest = [...this].sort((a, b) => this.weightOf(a[1]) - this.weightOf(b[1]));
    for (const [key] of lightest.slice(0, this.size / 2)) this.delete(key);
    this.hasDropped = true;
  }
}
