import type { Stored } from './stored';

/** A call of `loadMany` that has not begun, and to which ids may still be added. */
interface PendingLoad {
  readonly ids: string[];
  readonly start: () => void;
  readonly loaded: Promise<Map<string, Stored | Error>>;
}

/** Gathers the ids that one `getMany` has to load, and loads them together once Redis has answered all its reads. */
export class LoadBatch {
  private reading = 0;
  private next: PendingLoad | undefined;

  constructor(private readonly loadMany: (ids: string[]) => Promise<Map<string, Stored | Error>>) {}

  /** Puts off the load until `read` has ended, since it may add an id. */
  async whileReading<Result>(read: Promise<Result>): Promise<Result> {
    this.reading++;
    try {
      return await read;
    } finally {
      this.reading--;
      if (this.reading === 0) this.startSoon();
    }
  }

  async load(id: string): Promise<Stored | Error> {
    if (!this.next) {
      this.next = this.pendingLoad();
      this.startSoon();
    }
    this.next.ids.push(id);
    return (await this.next.loaded).get(id)!;
  }

  private pendingLoad(): PendingLoad {
    const ids: string[] = [];
    let start = (): void => undefined;
    const started = new Promise<void>((resolve) => {
      start = resolve;
    });
    return { ids, start, loaded: started.then(() => this.loadMany(ids)) };
  }

  /**
   * Starts the pending load unless a read is still under way. It waits for `setImmediate`, by which time the reads that
   * have just ended have added their ids.
   */
  private startSoon(): void {
    setImmediate(() => {
      if (this.reading > 0) return;
      this.next?.start();
      this.next = undefined;
    });
  }
}
