import { randomUUID } from 'node:crypto';
import { connectionOf } from '../../adapters/connection-of';
import { integer, invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { onceNameIsFree } from '../../collections/emptiness';
import { KeyshardError, withPopped } from '../../errors';
import { imitatesMark, kindOf, wrongType } from '../../layout/kinds';
import type { Bytes } from '../../redis/bytes';
import type { RedisClient } from '../../redis/client';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { explain, isReplyError } from '../../redis/failures';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import { slotOf } from '../../redis/slots';
import { inTurn, type Manner, WRITE } from '../../execute/turns';
import { type Codec, string } from '../codecs';
import { type Input, observed, Values } from '../values';
import * as scripts from './scripts';

export type KeptEnd = 'head' | 'tail';

export interface BoundedListOptions<T> {
  /** How many elements to keep, up to 100,000. */
  max: number;
  /** The end that gets new elements and is kept: 'head' with lpush (the default), or 'tail' with rpush. */
  keep?: KeptEnd;
  /** Default: strings. */
  codec?: Codec<T>;
  /** The list expires this long after its last push. */
  ttlMs?: number;
  /** Pushing an element that is already there moves it to the kept end. Elements are compared as stored. */
  unique?: boolean;
}

export const MAX_LIST_BOUND = 100_000;
/** The most comparisons that one push to a `unique` list may cost the server. */
const MAX_COMPARISONS = 1_000_000;
/** For calls that send one script at once. The socket keeps those in order, so they need not wait for each other. */
const ONE_STEP: Manner = { writes: true, group: 'one step' };

type PopCommand = 'LPOP' | 'RPOP';
type PopReply = [elements: Bytes[] | null, hasMore: number, deadline: number];

interface Popped {
  readonly elements: Bytes[];
  /** The list's PEXPIRETIME before the pop. */
  readonly deadline: number;
}

/** A value that no element has. The scripts remove an element by overwriting it with one. */
function tombstone(): Bytes {
  return `keyshard:removed:${randomUUID()}` as Bytes;
}

/** Keeps the last of each value, as pushing them one by one would. */
function withoutRepeats(elements: Bytes[]): Bytes[] {
  const lastFirst = new Set(elements.toReversed());
  return [...lastFirst].reverse();
}

export function checkKeptEnd(keep: unknown): KeptEnd {
  if (keep === 'head' || keep === 'tail') return keep;
  throw invalidArgument(`keep must be 'head' (for a list filled by LPUSH) or 'tail' (by RPUSH).`);
}

/** "The last n items": an ordinary list that cannot grow past `max`. Reads see only the `max` at the kept end. */
export class BoundedList<T = string> {
  private readonly connection: Connection;
  private readonly key: Bytes;
  private readonly slot: number;
  private readonly codec: Values<T>;
  private readonly max: number;
  private readonly keep: KeptEnd;
  private readonly ttlMs: number;
  private readonly unique: boolean;

  constructor(client: RedisClient, key: string | Buffer, options: BoundedListOptions<T>) {
    onlyKnownOptions('BoundedList', options, ['max', 'keep', 'codec', 'ttlMs', 'unique']);
    this.connection = connectionOf(client);
    this.key = this.connection.fullKey(key);
    this.slot = slotOf(this.key);
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.key);
    this.max = wholeNumber('max', options.max, 1, MAX_LIST_BOUND);
    this.keep = checkKeptEnd(options.keep ?? 'head');
    this.ttlMs = options.ttlMs === undefined ? 0 : wholeNumber('ttlMs', options.ttlMs, 1);
    this.unique = options.unique ?? false;
  }

  /** Pushes and trims in one atomic step. Resolves to the length after the trim. */
  lpush(...values: Input<T>[]): Promise<number> {
    return this.push('head', values);
  }

  rpush(...values: Input<T>[]): Promise<number> {
    return this.push('tail', values);
  }

  async lrange(start: number | string, stop: number | string): Promise<T[]> {
    const args = [integer('start', start), integer('stop', stop)];
    const elements = await this.step<Bytes[]>('lrange', 'read', scripts.range, args);
    return this.codec.decodeAll(elements);
  }

  async lindex(index: number | string): Promise<T | null> {
    const elements = await this.lrange(index, index);
    return elements.length > 0 ? elements[0]! : null;
  }

  async llen(): Promise<number> {
    return Number(await this.step('llen', 'read', scripts.size, []));
  }

  async lrem(count: number | string, value: Input<T>): Promise<number> {
    const wanted = integer('count', count);
    const encoded = observed(this.codec.encode(value));
    return inTurn(this.connection, this.key, 'lrem', WRITE, async () => {
      let total = 0;
      for (;;) {
        // As for LREM, the sign says from which end to remove.
        const stillWanted = wanted - Math.sign(wanted) * total;
        const args = [tombstone(), total, stillWanted, await encoded];
        const [removed, hasMore] = await this.run<[number, number]>('write', scripts.remove, args);
        total += Number(removed);
        if (Number(hasMore) === 0) return total;
      }
    });
  }

  lpop(): Promise<T | null>;
  lpop(count: number | string): Promise<T[] | null>;
  lpop(count?: number | string): Promise<T | T[] | null> {
    return this.pop('LPOP', count);
  }

  rpop(): Promise<T | null>;
  rpop(count: number | string): Promise<T[] | null>;
  rpop(count?: number | string): Promise<T | T[] | null> {
    return this.pop('RPOP', count);
  }

  /** Removes the list without blocking the server. */
  async clear(): Promise<void> {
    await this.step('clear', 'write', scripts.clear, []);
  }

  private async push(end: KeptEnd, values: unknown[]): Promise<number> {
    if (end !== this.keep) {
      const rightMethod = end === 'head' ? 'rpush' : 'lpush';
      throw invalidArgument(
        `${quoted(this.key)} keeps its ${this.keep}, so an element pushed at the ${end} would be dropped. Use ${rightMethod}, or keep: '${end}'.`,
      );
    }
    if (values.length === 0) throw invalidArgument('A push needs at least one value.');
    const encoded = observed(this.codec.encodeAll(values));
    // While a push waits for its codec, later calls must wait for the push.
    const manner = encoded instanceof Promise ? WRITE : ONE_STEP;
    const push = (): Promise<number> =>
      encoded instanceof Promise
        ? encoded.then((ready) => this.pushEncoded(ready))
        : this.pushEncoded(encoded);
    return Number(await inTurn(this.connection, this.key, end === 'head' ? 'lpush' : 'rpush', manner, push));
  }

  private pushEncoded(given: Bytes[]): Promise<number> {
    if (given.some((element) => imitatesMark(element, 'list'))) {
      throw new KeyshardError(
        'INVALID_VALUE',
        `Nothing was written to ${quoted(this.key)}: a value would make the list pass for another of keyshard's structures.`,
      );
    }
    const elements = this.unique ? withoutRepeats(given) : given;
    const kept = elements.slice(-this.max);
    const most = Math.floor(MAX_COMPARISONS / this.max);
    if (this.unique && kept.length > most) {
      throw invalidArgument(
        `Each value is compared with all of ${quoted(this.key)}, so more than ${most} in one push would stall the server. Push fewer at a time.`,
      );
    }
    return this.run('write', this.unique ? scripts.pushUnique : scripts.push, [this.ttlMs, ...kept]);
  }

  private async pop(command: PopCommand, count: number | string | undefined): Promise<T | T[] | null> {
    const wanted = wholeNumber('count', integer('count', count ?? 1), 0);
    const manner = wanted === 1 ? ONE_STEP : WRITE;
    return inTurn(this.connection, this.key, command.toLowerCase(), manner, async () => {
      const popped = await this.popInBatches(command, wanted);
      if (!popped) return null;
      try {
        if (count === undefined) return await this.codec.decode(popped.elements[0]!);
        return await this.codec.decodeAll(popped.elements);
      } catch (error) {
        // What cannot be decoded must not be lost.
        await this.putBack(command, popped);
        throw error;
      }
    });
  }

  /** Undefined if there is no list. */
  private async popInBatches(command: PopCommand, wanted: number): Promise<Popped | undefined> {
    const elements: Bytes[] = [];
    for (;;) {
      const args: Arg[] = [tombstone(), elements.length, command, wanted - elements.length];
      const request = this.run<PopReply>('write', scripts.pop, args);
      const [batch, hasMore, deadline] = await request.catch((error) => this.failWith(error, elements));
      if (batch === null && elements.length === 0) return undefined;
      for (const element of batch ?? []) elements.push(element);
      if (Number(hasMore) !== 1) return { elements, deadline };
    }
  }

  private async putBack(command: PopCommand, { elements, deadline }: Popped): Promise<void> {
    const request = this.run('write', scripts.unpop, [command, ...elements, deadline]);
    await request.catch((error) => this.failWith(error, elements));
  }

  /** Rejects with an error that carries the elements which a pop had already removed. */
  private async failWith(error: unknown, popped: Bytes[]): Promise<never> {
    throw withPopped(error, await this.codec.decodeOrBytes(popped));
  }

  /** Runs a call that needs only one script, in its turn. */
  private step<Reply>(method: string, effect: 'read' | 'write', script: Script, args: Arg[]): Promise<Reply> {
    return inTurn(this.connection, this.key, method, ONE_STEP, () => this.run<Reply>(effect, script, args));
  }

  /** Runs one of scripts.ts. `args` follow the two that all of them take. */
  private run<Reply>(effect: 'read' | 'write', script: Script, args: Arg[]): Promise<Reply> {
    const { connection, key, slot } = this;
    const allArgs = [this.max, Number(this.keep === 'head'), ...args];
    const runAt = (name: Bytes): Promise<Reply> =>
      connection.run<Reply>(script, slot, [name], allArgs).catch((cause) => this.fail(cause, effect));
    return onceNameIsFree(connection, key, () => runAt(key), effect === 'read' ? runAt : undefined);
  }

  private async fail(cause: unknown, effect: 'read' | 'write'): Promise<never> {
    if (!isReplyError(cause, 'WRONGTYPE')) throw explain(cause, this.key, effect);
    const kind = await kindOf(this.connection, this.key).catch(() => 'key of another type');
    throw wrongType(this.key, kind, 'list', { cause });
  }
}
