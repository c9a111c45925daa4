import { isRefusal } from '../protocol/move';
import type { Bytes } from '../redis/bytes';
import type { Relay } from '../redis/transport';

/** The application's own WATCHes. Any EXEC on the same node would end them. */
export class Watches {
  private readonly keysByNode = new Map<unknown, Set<Bytes>>();
  /** By a watched key: what has to be done before the EXEC, since Redis cannot see all of its changes. */
  private readonly lastSteps = new Map<Bytes, () => Promise<void>>();

  constructor(private readonly relay: Relay<unknown>) {}

  get isAny(): boolean {
    return this.keysByNode.size > 0;
  }

  add(keys: readonly Bytes[]): void {
    for (const key of keys) {
      const node = this.relay.nodeOf(key);
      const watched = this.keysByNode.get(node) ?? new Set<Bytes>();
      this.keysByNode.set(node, watched.add(key));
    }
  }

  /** Sends a WATCH together with a check of its keys. If that finds one changed, a first WATCH is taken back. */
  async begin<Result>(keys: readonly Bytes[], send: () => Promise<Result>): Promise<Result> {
    const wasWatching = this.isAny;
    this.add(keys);
    try {
      return await send();
    } catch (error) {
      // Or a change to the fence would abort a later transaction.
      if (!wasWatching && isRefusal(error)) await this.unwatch();
      throw error;
    }
  }

  /** For an EXEC whose transaction names `key`, or none. It gives the keys whose WATCH that ends. */
  endAt(key: Bytes | undefined): Bytes[] {
    const { keysByNode } = this;
    if (keysByNode.size === 0) return [];
    const nodes = key === undefined ? [...keysByNode.keys()] : [this.relay.nodeOf(key)];
    const ended = nodes.flatMap((node) => [...(keysByNode.get(node) ?? [])]);
    for (const node of nodes) keysByNode.delete(node);
    return ended;
  }

  /** The step of a key's first WATCH stands, as that WATCH does. */
  addLastStep(key: Bytes, step: () => Promise<void>): void {
    if (!this.lastSteps.has(key)) this.lastSteps.set(key, step);
  }

  /** For the keys that `endAt` has given. */
  takeLastSteps(keys: readonly Bytes[]): (() => Promise<void>)[] {
    const steps = keys.flatMap((key) => this.lastSteps.get(key) ?? []);
    for (const key of keys) this.lastSteps.delete(key);
    return steps;
  }

  /** For when the server ends them all. */
  forget(): void {
    this.lastSteps.clear();
    this.keysByNode.clear();
  }

  async unwatch(): Promise<void> {
    this.forget();
    await this.relay.prepare('UNWATCH', []).send();
  }
}
