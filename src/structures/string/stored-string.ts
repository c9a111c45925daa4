import { randomBytes } from 'node:crypto';
import { invalidArgument } from '../../arguments';
import { hasCode, KeyshardError, messageOf } from '../../errors';
import { FORMATS } from '../../layout/formats';
import { CHUNKS_POINTER, imitatesMark } from '../../layout/kinds';
import { KeyNames } from '../../layout/names';
import { exactlyOnce } from '../../layout/once';
import { collectorOf, listerOf } from '../../protocol/collector/collector';
import { deadlineIn, type Subject } from '../../protocol/collector/entries';
import { type Bytes, NO_BYTES, toBytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { isConnectionFailure } from '../../redis/failures';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import {
  CHUNK_BYTES,
  chunkGone,
  chunkKey,
  type Chunks,
  chunksIn,
  pointerTo,
  type ValuePlace,
} from './chunks';
import { inPieces, type Source } from './pieces';
import { Pin } from './pin';
import { readChunks, readParts } from './reading';
import * as scripts from './scripts';
import { DIGEST_LENGTH, PART_BYTES, StoredParts, type Sweep, type ValueStore } from './stored-parts';

export const DEFAULT_GRACE_MS = 60_000;

/** Its kind in the index. */
export const CHUNKED_STRING = 'string';

export interface StringState {
  readonly form: 'none' | 'plain' | 'chunked';
  /** The key's chunks; if it is not chunked, those that it has left behind. */
  readonly chunks?: Chunks;
  readonly size: number;
  readonly plainValue?: Bytes;
  /** A migration is making it plain, and a write does that job too. */
  readonly isMerging: boolean;
  /** Set if the key is neither a string nor chunked. */
  readonly otherKind?: string;
  /** An earlier release has given its chunks a TTL. */
  readonly chunksExpire?: boolean;
  /** The key's own, in epoch milliseconds. */
  readonly deadline: number | null;
  /** What a commit compares. */
  readonly expected: Arg[];
}

/** New data that is in Redis under a short TTL, and not yet the key's value. */
export interface Staged {
  readonly chunks: Chunks;
  readonly place: ValuePlace;
  isCommitted: boolean;
}

/** A version that stays while it is read, even if it is replaced. */
export interface PinnedVersion {
  pieces(): AsyncGenerator<Buffer>;
  release(): void;
}

/** Only a value in a store needs format 2, so older clients go on reading the others. */
const IN_REDIS_FORMAT = 1;

const warned = new WeakSet<ValueStore>();

function freshId(): string {
  return randomBytes(8).toString('hex');
}

/** The keys of one big string. They share a slot, so that a new version replaces the old in one step. */
export class StoredString {
  private readonly names: KeyNames;
  readonly parts: StoredParts | undefined;

  constructor(
    private readonly connection: Connection,
    readonly key: Bytes,
    private readonly graceMs = DEFAULT_GRACE_MS,
    private readonly store?: ValueStore,
  ) {
    this.parts = store && new StoredParts(connection, key, store);
    this.names = new KeyNames(key);
  }

  get label(): string {
    return quoted(this.key);
  }

  get registry(): Bytes {
    return this.names.companion('chunks');
  }

  chunkKeys({ id, count }: Pick<Chunks, 'id' | 'count'>): Bytes[] {
    return Array.from({ length: count }, (_, index) => chunkKey(this.names, id, index));
  }

  async readState(withPlainValue = false): Promise<StringState> {
    const [form, registered, isMerging, length, value, chunksExpire, deadline = -1] = await this.run<
      [Bytes, Bytes | null, number?, (number | null)?, (Bytes | null)?, (number | null)?, Bytes?]
    >(scripts.readState, [this.mergingFlag, this.names.companion('counter')], [Number(withPlainValue)]);
    const isChunked = form.startsWith(CHUNKS_POINTER);
    const pointer = isChunked ? form : registered;
    const chunks = pointer === null ? undefined : chunksIn(pointer, this.label);
    const common = {
      chunks,
      isMerging: Number(isMerging) === 1,
      deadline: deadlineIn(deadline),
      expected: [form, registered ?? NO_BYTES],
    };
    if (isChunked) {
      return { ...common, form: 'chunked', size: chunks!.size, chunksExpire: Boolean(chunksExpire) };
    }
    return {
      ...common,
      form: form === 'string' ? 'plain' : 'none',
      size: Number(length ?? 0),
      plainValue: value ?? undefined,
      otherKind: form === 'string' || form === 'none' ? undefined : form,
    };
  }

  /** For a chunked value that is in use. It sends nothing unless the key's TTL is news, or its chunks have one. */
  async bringIntoStep({ chunks, expected, deadline, chunksExpire }: StringState): Promise<void> {
    const listing = listerOf(this.connection).noteAlive(this.subject, { life: '', deadline });
    if (listing) await Promise.all([listing, this.parts?.lookAtSoon(chunks!.id, chunks!.parts ?? 0)]);
    if (chunksExpire) await this.run(scripts.keepChunks, this.chunkKeys(chunks!), [expected[0]!]);
  }

  /** Rejects with VERSION_GONE if the present version lacks a chunk. */
  async assertWhole(): Promise<void> {
    const { form, chunks } = await this.readState();
    if (form !== 'chunked') return;
    const found = await this.connection.send<number>(this.names.slot, 'EXISTS', this.chunkKeys(chunks!));
    if (found < chunks!.count && (await this.readState()).chunks?.id === chunks!.id) {
      throw chunkGone(this.key);
    }
  }

  /** Rejects with VERSION_GONE if a chunk is missing. */
  read(chunks: Chunks, pin?: Pin): AsyncGenerator<Buffer> {
    const { connection, names } = this;
    return chunks.parts === undefined
      ? readChunks(connection, names, chunks, pin)
      : readParts(connection, names, this.requireParts(), chunks, pin);
  }

  /** Removes from the store what is no longer any key's value, and resolves to the number of parts. */
  async sweepStore(buckets: Bytes[], terms: Partial<Sweep> = {}): Promise<number> {
    const { connection, graceMs } = this;
    const leftMs = async (key: Bytes, id: string): Promise<number> => {
      const owner = new StoredString(connection, key);
      await owner.sweep(await owner.readState());
      const ofChunk = Number(await connection.call('PTTL', chunkKey(owner.names, id, 0)));
      if (ofChunk !== -1) return ofChunk;
      // It is the present version, which lasts as long as its key. If that has just ended, the next sweep is due at once.
      const ofKey = Number(await connection.call('PTTL', key));
      return ofKey === -2 ? 0 : ofKey;
    };
    let again: NodeJS.Timeout | undefined;
    const onGone = (): void => {
      again ??= setTimeout(() => void this.sweepUnasked(buckets), graceMs + 10).unref();
    };
    return this.requireParts().sweep(buckets, { leftMs, graceMs, onGone, ...terms });
  }

  /** It never rejects: what it misses, a later sweep finds. A store that removes nothing would fill up unseen, though. */
  async sweepUnasked(buckets: Bytes[]): Promise<void> {
    await this.sweepStore(buckets).catch((error: unknown) => {
      if (!hasCode(error, 'STORE_FAILED') || warned.has(this.store!)) return;
      warned.add(this.store!);
      process.emitWarning(`An old version was not removed. ${messageOf(error)}`, {
        code: 'KEYSHARD_STORE_ERROR',
      });
    });
  }

  async pinForReading(chunks: Chunks): Promise<PinnedVersion> {
    const [{ id, count }, reader] = [chunks, freshId()];
    const pin = new Pin(() => this.onVersion(scripts.keepAlive, id, count, reader), this.graceMs);
    await pin.hold();
    return {
      pieces: () => this.read(chunks, pin),
      release: () => {
        pin.drop();
        this.onVersion(scripts.release, id, count, reader)
          .then(() => this.review(chunks))
          .catch(() => undefined);
      },
    };
  }

  /** Writes `source` beside the value, in that place. If `use` does not commit it, it goes. */
  async stage<Result>(
    source: Source,
    place: ValuePlace,
    version: string | undefined,
    use: (staged: Staged) => Promise<Result>,
  ): Promise<Result> {
    const id = freshId();
    const [isPlain, parts] = [place === 'plain', place === 'store' ? this.requireParts() : undefined];
    let [count, size, partCount] = [0, 0, 0];
    let staged: Staged | undefined;
    let canAnswer = true;
    const pin = new Pin(() => this.onVersion(scripts.keepAlive, id, count, ''), this.graceMs);
    const append = async (chunk: number, offset: number, piece: Bytes): Promise<void> => {
      count = chunk + 1;
      const keys = [chunkKey(this.names, id, chunk)];
      const reply = await collectorOf(this.connection).withRoom(() =>
        this.connection.run(scripts.append, this.names.slot, keys, [offset, piece, this.graceMs]),
      );
      if (Number(reply) === 0) throw this.expired();
    };
    try {
      // With a first byte, a chunk that has expired cannot come back. A sweep may have gone by its absence.
      if (parts) await append(0, 0, ' ' as Bytes);
      for await (const piece of inPieces(source, parts ? PART_BYTES : CHUNK_BYTES, this.label)) {
        if (isPlain && size === 0 && imitatesMark(toBytes(piece), 'string')) {
          throw new KeyshardError(
            'INVALID_VALUE',
            `Nothing was written to ${this.label}: the value would pass for a fence.`,
          );
        }
        await pin.hold();
        if (parts) {
          // An empty value needs no part.
          if (piece.length === 0) break;
          const index = partCount++;
          const digest = await pin.during(parts.put(id, index, piece));
          await append(0, 1 + index * DIGEST_LENGTH, digest);
        } else await append(isPlain ? 0 : count, isPlain ? size : 0, toBytes(piece));
        size += piece.length;
      }
      const chunkBytes = isPlain ? size : CHUNK_BYTES;
      const common = { id, version: version ?? id, size, chunkBytes, count };
      const chunks = parts
        ? { format: FORMATS.string, ...common, parts: partCount }
        : { format: IN_REDIS_FORMAT, ...common };
      return await use((staged = { chunks, place, isCommitted: false }));
    } catch (error) {
      canAnswer = !isConnectionFailure(error);
      throw error;
    } finally {
      pin.drop();
      // Left to expire, they could keep the server full for that long.
      const freeing = Promise.resolve(staged?.isCommitted || this.onVersion(scripts.release, id, count, ''))
        .then(() => this.review({ id, parts: partCount }))
        .catch(() => undefined);
      if (canAnswer) await freeing;
    }
  }

  /** Makes `next` the value. False if the key has changed since `look`. */
  async commit(
    { chunks, expected, deadline }: StringState,
    next: Staged | 'NOTHING' | 'SWEEP',
    ttl?: number | 'KEEP',
  ): Promise<boolean> {
    const { connection, names } = this;
    const old = chunks ? this.chunkKeys(chunks) : [];
    const [keys, outcome]: [Bytes[], Arg] =
      typeof next === 'string'
        ? [[], next]
        : [this.chunkKeys(next.chunks), next.place === 'plain' ? 'PLAIN' : pointerTo(next.chunks)];
    if (typeof next !== 'string' && next.place !== 'plain') {
      await this.listAsNew(ttl === 'KEEP' ? deadline : this.deadlineAfter(ttl));
    }
    const reply = await exactlyOnce(connection, names, names.slot, 'until answered', (run) =>
      run<number>(
        scripts.commit,
        [this.key, this.registry, this.pinKey(chunks?.id ?? 'none'), ...old, ...keys],
        [...expected, old.length, ttl ?? '', outcome],
      ),
    );
    if (reply < 0) throw this.expired();
    if (typeof next !== 'string') next.isCommitted = reply > 0;
    if (reply > 0 && chunks && next === 'NOTHING') await listerOf(connection).noteGone(this.subject);
    if (reply > 0 && chunks) await this.review(chunks).catch(() => undefined);
    return reply > 0;
  }

  /** Frees the chunks that an expiry, or a raw DEL or SET, has left behind. Resolves to whether it did. */
  async sweep(state: StringState): Promise<boolean> {
    return state.form !== 'chunked' && state.chunks !== undefined && this.commit(state, 'SWEEP');
  }

  async setMerging(isMerging: boolean): Promise<void> {
    const { connection, mergingFlag, graceMs } = this;
    await (isMerging
      ? connection.call('SET', mergingFlag, '', 'PX', graceMs)
      : connection.call('DEL', mergingFlag));
  }

  async adopt(): Promise<void> {
    const id = freshId();
    await this.listAsNew(deadlineIn(await this.connection.call('PEXPIRETIME', this.key)));
    await this.run(
      scripts.adopt,
      [chunkKey(this.names, id, 0)],
      [pointerTo({ format: IN_REDIS_FORMAT, id, version: id, size: 'SIZE', chunkBytes: 'SIZE', count: 1 })],
    );
  }

  /** Its entry in the index. */
  get subject(): Subject {
    return { kind: CHUNKED_STRING, key: this.key };
  }

  private deadlineAfter(ttlMs: number | undefined): number | null {
    return ttlMs === undefined ? null : collectorOf(this.connection).now + ttlMs;
  }

  private listAsNew(deadline: number | null): Promise<void> {
    return collectorOf(this.connection).listNew(this.subject, deadline);
  }

  private requireParts(): StoredParts {
    if (this.parts) return this.parts;
    throw invalidArgument(`${this.label} keeps its bytes in a store. Pass that \`store\`.`);
  }

  /** After a version has been stored, replaced or given up. */
  private async review({ id, parts = 0 }: Pick<Chunks, 'id' | 'parts'>): Promise<void> {
    if (parts === 0 || !this.parts) return;
    await this.parts.lookAtSoon(id, parts);
    await this.sweepUnasked([this.parts.ownBucket]);
  }

  private get mergingFlag(): Bytes {
    return this.names.companion('merging');
  }

  private onVersion(script: Script, id: string, count: number, reader: string): Promise<unknown> {
    const keys = [this.key, this.pinKey(id), ...this.chunkKeys({ id, count })];
    return this.connection.run(script, this.names.slot, keys, [id as Bytes, reader as Bytes, this.graceMs]);
  }

  private pinKey(id: string): Bytes {
    return this.names.companion(`pin.${id}`);
  }

  private expired(): KeyshardError {
    return new KeyshardError(
      'VERSION_GONE',
      `Nothing was written to ${this.label}: its new chunks expired or were evicted first. Write it again.`,
    );
  }

  private run<Reply>(script: Script, keys: Bytes[], args: Arg[]): Promise<Reply> {
    return this.connection.run(script, this.names.slot, [this.key, this.registry, ...keys], args);
  }
}
