import type { Bytes } from '../redis/bytes';
import type { Relay } from '../redis/transport';

/** The application's own WATCHes. Any EXEC on the same node would end them. */
export class Watches {
  private readonly keysByNode = new Map<unknown, Set<Bytes>>();
  /** For each watched key whose changes Redis cannot all see: a check to run just before the EXEC. */
  private readonly lastSteps = new Map<Bytes, () => Promise<void>>();

  constructor(private readonly relay: Relay<unknown>) {}

  get isAny(): boolean {
    return this.keysByNode.size > 0;
  }

  add(keys: readonly Bytes[]): void {
    for (const key of keys) {
      const node = this.relay.nodeOf(key);
      const watched = this.keysByNode.get(node) ?? new Set<Bytes>();
      watched.add(key);
      this.keysByNode.set(node, watched);
    }
  }

  /**
   * Runs `send`, which sends a WATCH together with a check of its keys. If either of them fails, the
   * WATCH is taken back, unless the application had an earlier one, which UNWATCH would end too.
   */
  async begin<Result>(keys: readonly Bytes[], send: () => Promise<Result>): Promise<Result> {
    const wasWatching = this.isAny;
    this.add(keys);
    try {
      return await send();
    } catch (error) {
      // If the WATCH stayed, a change to the fence would abort a later transaction.
      if (!wasWatching) await this.unwatch();
      throw error;
    }
  }

  /**
   * Forgets the WATCHes that an EXEC ends, and gives their keys. `key` is one of the transaction's keys, and says
   * which node gets the EXEC. Without one, the WATCHes on all nodes count as ended.
   */
  endAt(key: Bytes | undefined): Bytes[] {
    const { keysByNode } = this;
    if (keysByNode.size === 0) return [];
    const nodes = key === undefined ? [...keysByNode.keys()] : [this.relay.nodeOf(key)];
    const ended = nodes.flatMap((node) => [...(keysByNode.get(node) ?? [])]);
    for (const node of nodes) keysByNode.delete(node);
    return ended;
  }

  /**
   * Adds a check to run before the EXEC. If a key is watched twice the first check stays, as Redis keeps the first
   * WATCH.
   */
  addLastStep(key: Bytes, step: () => Promise<void>): void {
    if (!this.lastSteps.has(key)) this.lastSteps.set(key, step);
  }

  /** Removes and gives the checks of `keys`, which are those that `endAt` has given. */
  takeLastSteps(keys: readonly Bytes[]): (() => Promise<void>)[] {
    const steps = keys.flatMap((key) => this.lastSteps.get(key) ?? []);
    for (const key of keys) this.lastSteps.delete(key);
    return steps;
  }

  /** Forgets every WATCH, for when the server has ended them all. */
  forget(): void {
    this.lastSteps.clear();
    this.keysByNode.clear();
  }

  /** Ends every WATCH. It never rejects. */
  async unwatch(): Promise<void> {
    const oneKeyOfEachNode = Array.from(this.keysByNode.values(), ([key]) => key!);
    this.forget();
    await Promise.all(oneKeyOfEachNode.map((key) => this.unwatchAt(key)));
  }

  /** Sends an UNWATCH to the node of `key`. It never rejects: a connection that fails loses its WATCHes anyway. */
  async unwatchAt(key: Bytes): Promise<void> {
    const unwatch = this.relay.prepare('UNWATCH', [], { key });
    await unwatch.send().catch(() => undefined);
  }
}
