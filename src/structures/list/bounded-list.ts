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
const MAX_COMPARISONS = 1_000_000;
/** Calls that are one command each keep their order on the socket. */
const ONE_STEP: Manner = { writes: true, group: 'one step' };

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
    return this.codec.decodeAll(
      await this.step<Bytes[]>('read', scripts.range, [integer('start', start), integer('stop', stop)]),
    );
  }

  async lindex(index: number | string): Promise<T | null> {
    const elements = await this.lrange(index, index);
    return elements.length > 0 ? elements[0]! : null;
  }

  async llen(): Promise<number> {
    return Number(await this.step('read', scripts.size, []));
  }

  async lrem(count: number | string, value: Input<T>): Promise<number> {
    const [wanted, encoded] = [integer('count', count), observed(this.codec.encode(value))];
    return inTurn(this.connection, this.key, WRITE, async () => {
      for (let total = 0; ;) {
        const args = [tombstone(), total, wanted - Math.sign(wanted) * total, await encoded];
        const [removed, hasMore] = await this.run<[number, number]>('write', scripts.remove, args);
        total += Number(removed);
        if (!Number(hasMore)) return total;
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
    await this.step('write', scripts.clear, []);
  }

  private async push(end: KeptEnd, values: unknown[]): Promise<number> {
    if (end !== this.keep) {
      throw invalidArgument(
        `${quoted(this.key)} keeps its ${this.keep}, so an element pushed at the ${end} would be dropped. Use ${end === 'head' ? 'rpush' : 'lpush'}, or keep: '${end}'.`,
      );
    }
    if (values.length === 0) throw invalidArgument('A push needs at least one value.');
    const encoded = observed(this.codec.encodeAll(values));
    const manner = encoded instanceof Promise ? WRITE : ONE_STEP;
    const push = (): Promise<number> =>
      encoded instanceof Promise
        ? encoded.then((ready) => this.pushEncoded(ready))
        : this.pushEncoded(encoded);
    return Number(await inTurn(this.connection, this.key, manner, push));
  }

  private pushEncoded(given: Bytes[]): Promise<number> {
    let elements = given;
    if (elements.some((element) => imitatesMark(element, 'list'))) {
      throw new KeyshardError(
        'INVALID_VALUE',
        `Nothing was written to ${quoted(this.key)}: a value would make the list pass for another of keyshard's structures.`,
      );
    }
    if (this.unique) elements = [...new Set(elements.toReversed())].reverse();
    const most = Math.floor(MAX_COMPARISONS / this.max);
    if (this.unique && Math.min(elements.length, this.max) > most) {
      throw invalidArgument(
        `Each value is compared with all of ${quoted(this.key)}, so more than ${most} in one push would stall the server. Push fewer at a time.`,
      );
    }
    return this.run('write', scripts.push, [this.ttlMs, Number(this.unique), ...elements.slice(-this.max)]);
  }

  private async pop(command: 'LPOP' | 'RPOP', count: number | string | undefined): Promise<T | T[] | null> {
    const wanted = wholeNumber('count', integer('count', count ?? 1), 0);
    return inTurn(this.connection, this.key, wanted === 1 ? ONE_STEP : WRITE, () =>
      this.popNow(command, wanted, count === undefined),
    );
  }

  private async popNow(command: 'LPOP' | 'RPOP', wanted: number, isSingle: boolean): Promise<T | T[] | null> {
    const popped: Bytes[] = [];
    let deadline = -1;
    for (let hasMore = true; hasMore;) {
      const args: Arg[] = [tombstone(), popped.length, command, wanted - popped.length];
      const [batch, more, expiresAt] = await this.run<[Bytes[] | null, number, number]>(
        'write',
        scripts.pop,
        args,
      ).catch(async (error: unknown) =>
        Promise.reject(withPopped(error, await this.codec.decodeOrBytes(popped)) as Error),
      );
      if (batch === null && popped.length === 0) return null;
      for (const element of batch ?? []) popped.push(element);
      [hasMore, deadline] = [Number(more) === 1, expiresAt];
    }
    try {
      return await (isSingle ? this.codec.decode(popped[0]!) : this.codec.decodeAll(popped));
    } catch (error) {
      // What cannot be decoded must not be lost.
      await this.run('write', scripts.unpop, [command, ...popped, deadline]).catch(
        async (failure: unknown) => {
          throw withPopped(failure, await this.codec.decodeOrBytes(popped));
        },
      );
      throw error;
    }
  }

  private step<Reply>(effect: 'read' | 'write', script: Script, args: Arg[]): Promise<Reply> {
    return inTurn(this.connection, this.key, ONE_STEP, () => this.run<Reply>(effect, script, args));
  }

  private run<Reply>(effect: 'read' | 'write', script: Script, args: Arg[]): Promise<Reply> {
    const { connection, key } = this;
    const attempt = (): Promise<Reply> =>
      connection
        .run<Reply>(script, this.slot, [key], [this.max, Number(this.keep === 'head'), ...args])
        .catch(async (cause: unknown) => {
          if (!isReplyError(cause, 'WRONGTYPE')) throw explain(cause, key, effect);
          throw wrongType(key, await kindOf(connection, key).catch(() => 'key of another type'), 'list', {
            cause,
          });
        });
    return onceNameIsFree(connection, key, attempt);
  }
}

function tombstone(): Bytes {
  return `keyshard:removed:${randomUUID()}` as Bytes;
}
