import { connectionOf } from '../../adapters/connection-of';
import { onlyKnownOptions, wholeNumber } from '../../arguments';
import { onceNameIsFree } from '../../collections/emptiness';
import type { EvictionOptions } from '../../layout/eviction';
import { KeyNames } from '../../layout/names';
import { collectorOf } from '../../protocol/collector/collector';
import type { RedisClient } from '../../redis/client';
import type { Connection } from '../../redis/connection';
import { explain, explained, isReplyError } from '../../redis/failures';
import { inTurn, type Manner, READ, WRITE } from '../../execute/turns';
import { absenceOf, unlessSlowOrFailing } from './absence';
import { dealBucketSlots } from './buckets';
import { earlierAdds, noteAdd } from './earlier-adds';
import { keepsChanging, notACounter, Outdated, tooLarge } from './failures';
import { freeEndedCounter, meetOldCounter, removeKey } from './life';
import { assertIsCounter, type Counter, knownCounter, loadCounter, type Purpose } from './loading';
import { NOT_A_COUNT } from './scripts';
import { freshState, SpreadCounter } from './spread-counter';
import { inheritsBuckets, isUnmet } from './state';
import { takeByGuess } from './taking';

export interface ShardedCounterOptions extends EvictionOptions {
  /** Up to 256, for a counter that has none yet. Default: one for each primary. */
  buckets?: number;
}

const MAX_BUCKETS = 256;
/** How often a call is made while the key keeps being replaced under it. */
const MAX_ATTEMPTS = 50;

/** One client's adds and takes do not wait for each other, since a hot counter gets both all the time. */
const CHANGE: Manner = { writes: true, group: 'counter' };

/** A count whose writes are spread over the primaries, for flash-sale stock. It never goes below zero. */
export class ShardedCounter {
  private readonly connection: Connection;
  private readonly names: KeyNames;

  constructor(
    client: RedisClient,
    key: string | Buffer,
    private readonly options: ShardedCounterOptions = {},
  ) {
    onlyKnownOptions('ShardedCounter', options, ['buckets', 'cache', 'assumeNoEviction']);
    this.connection = connectionOf(client);
    this.names = new KeyNames(this.connection.fullKey(key));
    if (options.buckets !== undefined) wholeNumber('buckets', options.buckets, 1, MAX_BUCKETS);
  }

  /** Spreads `amount` evenly over the buckets. Each share applies once, even if ioredis resends it. */
  async add(amount = 1): Promise<void> {
    wholeNumber('The amount to add', amount, 0);
    const { connection, names } = this;
    return inTurn(connection, names.key, 'add', CHANGE, () => {
      const adding = this.run('write', async (known) => {
        const counter = known ?? (await this.load('add'));
        return counter.add(amount);
      });
      noteAdd(connection, names.key, adding);
      return adding;
    });
  }

  /** Exact when no write overlaps it. */
  async total(): Promise<number> {
    const count = async (known: Counter | undefined): Promise<number> => {
      const counter = known ?? (await this.load('total'));
      return counter.total();
    };
    const total = await inTurn(this.connection, this.names.key, 'total', READ, () =>
      this.run('read', count, () => 0),
    );
    if (!Number.isSafeInteger(total)) throw tooLarge(this.names);
    return total;
  }

  /** Takes all of `amount` or nothing. False, "sold out", comes only after every bucket has been tried. */
  async take(amount = 1): Promise<boolean> {
    wholeNumber('The amount to take', amount, 1);
    const { connection, names } = this;
    const takeNow = (): Promise<boolean> =>
      this.run('write', (known) => known?.take(amount) ?? this.loadAndTake(amount));
    return inTurn(connection, names.key, 'take', CHANGE, async () => {
      const adds = earlierAdds(connection, names.key);
      const isTaken = await takeNow();
      if (isTaken || !adds) return isTaken;
      // The take found too little, but it may have overtaken an add that this client made before it.
      await adds;
      return takeNow();
    });
  }

  /** Sets it to zero, by deleting its key. */
  clear(): Promise<void> {
    const { connection, names } = this;
    const clearNow = async (): Promise<void> => {
      const state = await freshState(connection, names);
      await assertIsCounter(connection, names, state);
      if (isUnmet(state)) {
        // A counter of 0.1.0 may live without its key, so deleting the key would not end it. It is met first, after
        // which an absent key means that it has ended. Outdated starts the next attempt.
        await meetOldCounter(connection, names, state, this.options);
        throw new Outdated();
      }
      if (!(await removeKey(connection, names, state))) throw new Outdated();
      const known = knownCounter(connection, names);
      if (known instanceof SpreadCounter) known.end();
      if (state.record) await freeEndedCounter(connection, names);
    };
    return inTurn(connection, names.key, 'clear', WRITE, () => this.run('write', clearNow));
  }

  /**
   * Runs `work` with the counter that this client remembers, if any. Whenever the key turns out to have been replaced,
   * it runs `work` again with none, so that the counter is loaded anew.
   */
  private run<Result>(
    effect: 'read' | 'write',
    work: (known: Counter | undefined) => Promise<Result>,
    ifAbsent?: () => Result,
  ): Promise<Result> {
    const { connection, names } = this;
    collectorOf(connection).noteCall(names.key);
    const runAttempts = async (): Promise<Result> => {
      for (let attempt = 1; attempt <= MAX_ATTEMPTS; attempt++) {
        try {
          return await work(attempt === 1 ? this.current : undefined);
        } catch (error) {
          if (isReplyError(error, NOT_A_COUNT)) throw await notACounter(connection, names);
          const hasChanged = error instanceof Outdated || isReplyError(error, 'WRONGTYPE');
          if (!hasChanged) throw explain(error, names.key, effect);
        }
      }
      throw keepsChanging(names);
    };
    return onceNameIsFree(connection, names.key, runAttempts, ifAbsent);
  }

  private get current(): Counter | undefined {
    const known = knownCounter(this.connection, this.names);
    return known instanceof SpreadCounter && !known.isCurrent ? undefined : known;
  }

  /**
   * Loads the counter. If that fails, nothing has been added or taken yet, so the error is explained as that of a read.
   */
  private async load(purpose: Purpose): Promise<Counter> {
    const { connection, names } = this;
    try {
      return await loadCounter(connection, names, purpose, this.options);
    } catch (error) {
      if (isReplyError(error, 'WRONGTYPE')) throw new Outdated();
      throw explain(error, names.key, 'read');
    }
  }

  /**
   * Takes from a counter that has to be loaded first. Its record is on the key's node, but the other nodes' stock
   * must stay on sale while that one is down. So if the record does not come soon, the buckets are guessed.
   */
  private async loadAndTake(amount: number): Promise<boolean> {
    const { connection, names } = this;
    const known = knownCounter(connection, names);
    const mayHaveEnded = known instanceof SpreadCounter && !known.mayLast;
    const mayGuess = connection.isCluster && !mayHaveEnded;

    let loading: Promise<Counter> | undefined;
    if (mayGuess) {
      if (!absenceOf(connection).isAway(names.slot)) {
        loading = this.load('take');
        const loadedSoon = await unlessSlowOrFailing(loading);
        if (loadedSoon) return loadedSoon.take(amount);
      }
      if (await this.takeWithoutRecord(amount)) return true;
    }
    const counter = await (loading ?? this.load('take'));
    return counter.take(amount);
  }

  /** Takes from a guessed bucket. It leaves the first bucket out, so false does not mean "sold out". */
  private async takeWithoutRecord(amount: number): Promise<boolean> {
    const { connection, names } = this;
    const slots = await explained(names.key, 'read', () =>
      dealBucketSlots(connection, names, this.options.buckets),
    );
    const id = await takeByGuess(connection, names, slots, amount);
    if (id === undefined) return false;
    const absence = absenceOf(connection);
    if (absence.isSilent(names.slot)) return true;
    // The key's node may only have been slow to connect. If it answers now, the stock must be of the present life.
    const state = await absence.unlessSilent(names.slot, freshState(connection, names));
    if (!state) return true;
    if (!state.life) return false;
    return id === '' ? inheritsBuckets(state.life) : id === state.life.id;
  }
}
