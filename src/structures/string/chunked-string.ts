import { Readable } from 'node:stream';
import { LRUCache } from 'lru-cache';
import { connectionOf } from '../../adapters/connection-of';
import { describe, invalidArgument, onlyKnownOptions, wholeNumber } from '../../arguments';
import { onceNameIsFree } from '../../collections/emptiness';
import { hasCode } from '../../errors';
import { wrongType } from '../../layout/kinds';
import { collectorOf } from '../../protocol/collector/collector';
import { type Bytes, toBuffer } from '../../redis/bytes';
import type { RedisClient } from '../../redis/client';
import { perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { explained } from '../../redis/failures';
import { inTurn, type Manner, READ, WRITE } from '../../execute/turns';
import { type Codec, string } from '../codecs';
import { type Input, observed, Values } from '../values';
import { type Chunks, placeOf, type ValuePlace } from './chunks';
import type { Source } from './pieces';
import { formOfNewString, rolloutOfSiblings } from './siblings';
import { checkStore, type ValueStore } from './stored-parts';
import { DEFAULT_GRACE_MS, type Staged, StoredString, type StringState } from './stored-string';
import { Uploads } from './uploads';

export interface ChunkedStringOptions<T> {
  /** Default: strings. */
  codec?: Codec<T>;
  /** The value expires this long after `set`. */
  ttlMs?: number;
  /** The form of a new value. By default 'plain' where old data is, until its migration has run; otherwise 'chunked'. */
  createAs?: 'chunked' | 'plain';
  /** How long the chunks of a writer or a reader that has died or stalled stay, and an old version in a store. Default 60,000. */
  graceMs?: number;
  /** Keeps the bytes there, and only the pointer in Redis. */
  store?: ValueStore;
}

export interface Versioned<T> {
  value: T | null;
  /** Null if there is no value, or if it is still a plain string. */
  version: string | null;
}

async function* asBytes(source: Iterable<unknown> | AsyncIterable<unknown>): AsyncGenerator<Uint8Array> {
  for await (const piece of source) {
    if (typeof piece !== 'string' && !(piece instanceof Uint8Array)) {
      throw invalidArgument(`A stream must give strings or bytes, not ${describe(piece)}.`);
    }
    yield typeof piece === 'string' ? Buffer.from(piece) : piece;
  }
}

function isIterable(source: unknown): boolean {
  return Symbol.iterator in Object(source) || Symbol.asyncIterator in Object(source);
}

function byteStreamOf(pieces: Iterable<Buffer> | AsyncIterable<Buffer>): Readable {
  return Readable.from(pieces, { objectMode: false });
}

const MAX_TTL_MS = 1e12;
/** A read on a replica cannot pin its version, so it gives up after losing this many to a busy writer. */
const MAX_UNPINNED_READS = 20;

const SWEEP_EVERY_MS = 10_000;
/** The templates whose parts in a store this client has swept a moment ago. */
const sweptTemplates = perDatabase(() => new LRUCache<Bytes, true>({ max: 1000, ttl: SWEEP_EVERY_MS }));

/** A big string as versioned chunks behind a small pointer. A reader gets one whole version, never a mix. */
export class ChunkedString<T = string> {
  private readonly connection: Connection;
  private readonly stored: StoredString;
  private readonly codec: Values<T>;
  private readonly uploads: Uploads;

  constructor(
    client: RedisClient,
    key: string | Buffer,
    private readonly options: ChunkedStringOptions<T> = {},
  ) {
    onlyKnownOptions('ChunkedString', options, ['codec', 'ttlMs', 'createAs', 'graceMs', 'store']);
    checkStore(options.store);
    if (![undefined, 'chunked', 'plain'].includes(options.createAs)) {
      throw invalidArgument(`createAs must be 'chunked' or 'plain'.`);
    }
    if (options.ttlMs !== undefined) wholeNumber('ttlMs', options.ttlMs, 1, MAX_TTL_MS);
    this.connection = connectionOf(client);
    const fullKey = this.connection.fullKey(key);
    const graceMs = wholeNumber('graceMs', options.graceMs ?? DEFAULT_GRACE_MS, 30, 1e9);
    this.stored = new StoredString(this.connection, fullKey, graceMs, options.store);
    this.codec = new Values(options.codec ?? (string() as Codec<T>), fullKey);
    this.uploads = new Uploads(this.connection, fullKey);
  }

  async get(): Promise<T | null> {
    const found = await this.getIfChanged(null);
    return found!.value;
  }

  /** Undefined, after one small read, if `version` is still the present one. */
  getIfChanged(version: string | null): Promise<Versioned<T> | undefined> {
    return this.read<Versioned<T> | undefined>('get', { value: null, version: null }, async () => {
      let lostId: string | undefined;
      for (let attempt = 1; ; attempt++) {
        const { form, chunks, plainValue } = await this.readState({ withPlainValue: true });
        if (form !== 'chunked') {
          return { value: await this.codec.decodeOrNull(plainValue ?? null), version: null };
        }
        if (chunks!.version === version) return undefined;
        // The first attempt writes nothing. Later ones pin their version, so that a busy writer cannot starve them.
        const pinned = attempt > 1 ? await this.stored.pinForReading(chunks!) : undefined;
        try {
          const value = await this.decodePieces(pinned?.pieces() ?? this.stored.read(chunks!));
          return { value, version: chunks!.version };
        } catch (error) {
          // A chunk is gone if the version was replaced meanwhile, and then the read starts again. But if the same
          // version fails twice, it is still the present one, and so is damaged.
          if (!hasCode(error, 'VERSION_GONE') || lostId === chunks!.id) throw error;
          if (!pinned && attempt >= MAX_UNPINNED_READS) throw error;
          lostId = chunks!.id;
        } finally {
          pinned?.release();
        }
      }
    });
  }

  /** Null if there is no value, or if it is still a plain string. */
  version(): Promise<string | null> {
    return this.read('version', null, async () => {
      const { form, chunks } = await this.readState();
      return form === 'chunked' ? chunks!.version : null;
    });
  }

  strlen(): Promise<number> {
    return this.read('strlen', 0, async () => (await this.readState()).size);
  }

  /**
   * The stored bytes of one version, which stays while they are read. Null if there is no value.
   * On a replica nothing keeps the version, so the stream fails with VERSION_GONE if that is replaced meanwhile.
   */
  getStream(): Promise<Readable | null> {
    return this.read('getStream', null, async () => {
      for (;;) {
        const { form, chunks, plainValue } = await this.readState({ withPlainValue: true });
        if (form !== 'chunked') return plainValue === undefined ? null : byteStreamOf([toBuffer(plainValue)]);
        const stream = await this.streamOf(chunks!);
        if (stream) return stream;
      }
    });
  }

  /** Replaces the value and its TTL in one step. A plain string stays plain. */
  async set(value: Input<T>, options?: { ttlMs?: number }): Promise<'OK'> {
    const ttlMs = this.ttlFrom(options);
    const encoded = observed(this.codec.encodeBuffer(value));
    const earlierUploads = this.uploads.underWay;
    await this.inTurn('set', WRITE, async () => {
      const source = [await encoded];
      await collectorOf(this.connection).withRoom(async () => {
        const state = await this.readState();
        await this.stage(source, state, (staged) => this.commit(staged, ttlMs));
      });
      this.uploads.end(earlierUploads);
    });
    return 'OK';
  }

  /** As `set`, from bytes or text that the codec does not see. Later calls do not wait for it, and a later write wins. */
  async setStream(
    source: Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>,
    options?: { ttlMs?: number },
  ): Promise<'OK'> {
    // The stream is read only after some round trips. Until then, an error with no listener would end the process.
    if (source instanceof Readable) source.on('error', () => undefined);
    const earlierUploads = this.uploads.underWay;
    const upload = this.uploads.begin();
    try {
      const ttlMs = this.ttlFrom(options);
      if (!isIterable(source)) {
        throw invalidArgument(`setStream takes a stream or another iterable, not ${describe(source)}.`);
      }
      const commit = (staged: Staged): Promise<void> =>
        this.inTurn('setStream', WRITE, async () => {
          const isOvertaken = !this.uploads.underWay.includes(upload);
          if (!isOvertaken) await this.commit(staged, ttlMs);
          this.uploads.end(earlierUploads);
        });
      const state = await this.inTurn('version', READ, () => this.readState());
      await explained(this.stored.key, 'write', () => this.stage(asBytes(source), state, commit));
      return 'OK';
    } finally {
      this.uploads.end([upload]);
      if (source instanceof Readable) source.destroy();
    }
  }

  /** Resolves to whether there was a value. */
  delete(): Promise<boolean> {
    const earlierUploads = this.uploads.underWay;
    return this.inTurn('delete', WRITE, async () => {
      let state = await this.readState();
      while (!(await this.stored.delete(state))) state = await this.readState();
      this.uploads.end(earlierUploads);
      return state.form !== 'none';
    });
  }

  /**
   * Removes from the store what keys with names like this one no longer need, and resolves to the number of parts.
   * Ordinary use of any such key does that too, now and then.
   */
  async sweep(): Promise<number> {
    const { key, parts } = this.stored;
    if (!parts) throw invalidArgument('sweep needs the option `store`.');
    return explained(key, 'read', () => this.stored.sweepStore(parts.allBuckets));
  }

  private async decodePieces(pieces: AsyncIterable<Buffer>): Promise<T> {
    const all: Buffer[] = [];
    for await (const piece of pieces) all.push(piece);
    return this.codec.decodeBuffer(Buffer.concat(all));
  }

  /** Undefined if the version was replaced before it could be pinned. */
  private async streamOf(chunks: Chunks): Promise<Readable | undefined> {
    const pinned = await this.stored.pinForReading(chunks);
    if (!pinned) return byteStreamOf(this.stored.read(chunks));
    let isPinnedInTime = false;
    try {
      const latest = await this.readState();
      isPinnedInTime = latest.form === 'chunked' && latest.chunks!.id === chunks.id;
    } finally {
      if (!isPinnedInTime) pinned.release();
    }
    if (!isPinnedInTime) return undefined;
    return byteStreamOf(pinned.pieces()).once('close', () => pinned.release());
  }

  private sweepStoreIfDue(): void {
    const { parts } = this.stored;
    if (!parts) return;
    const swept = sweptTemplates(this.connection);
    if (swept.has(parts.template)) return;
    swept.set(parts.template, true, { ttl: Math.min(SWEEP_EVERY_MS, this.options.graceMs ?? Infinity) });
    void this.stored.sweepUnasked(parts.allBuckets);
  }

  private ttlFrom(options: { ttlMs?: number } = {}): number | undefined {
    onlyKnownOptions('set', options, ['ttlMs']);
    return options.ttlMs === undefined
      ? this.options.ttlMs
      : wholeNumber('ttlMs', options.ttlMs, 1, MAX_TTL_MS);
  }

  /** As `inTurn`, for a read. `ifAbsent` is its result for a key that does not exist. */
  private read<Result>(method: string, ifAbsent: Result, work: () => Promise<Result>): Promise<Result> {
    return this.inTurn(method, READ, work, () => ifAbsent);
  }

  /** Runs `work` in its turn among this client's calls on the key, and gives its failures a code. */
  private inTurn<Result>(
    method: string,
    manner: Manner,
    work: () => Promise<Result>,
    ifAbsent?: () => Result,
  ): Promise<Result> {
    const { key } = this.stored;
    collectorOf(this.connection).noteCall(key);
    return inTurn(this.connection, key, method, manner, () =>
      explained(key, manner.writes ? 'write' : 'read', () =>
        onceNameIsFree(this.connection, key, work, ifAbsent),
      ),
    );
  }

  private async stage(
    source: Source,
    state: StringState,
    use: (staged: Staged) => Promise<void>,
  ): Promise<void> {
    await this.stored.stage(source, await this.placeFor(state), undefined, use);
  }

  /** Where a write is to put its value: where the present one is, if there is one. */
  private async placeFor({ form, chunks, isMerging }: StringState): Promise<ValuePlace> {
    if (form === 'plain') return 'plain';
    if (form === 'chunked') return isMerging ? 'plain' : placeOf(chunks!);
    if (await this.createsPlain()) return 'plain';
    return this.options.store ? 'store' : 'chunks';
  }

  private async createsPlain(): Promise<boolean> {
    const { createAs } = this.options;
    if (createAs) return createAs === 'plain';
    const form = await formOfNewString(this.connection, this.stored.key);
    return form !== 'new';
  }

  /**
   * Makes a staged value the key's value. If it now belongs in another place, as after a migration has changed the
   * key's form, it is first staged again there.
   */
  private async commit(staged: Staged, ttlMs: number | undefined): Promise<void> {
    for (;;) {
      const state = await this.readState();
      const place = await this.placeFor(state);
      if (place !== staged.place) {
        return this.stage(this.stored.read(staged.chunks), state, (again) => this.commit(again, ttlMs));
      }
      if (await this.stored.commit(state, staged, ttlMs)) return;
    }
  }

  /**
   * Reads the state, and does the upkeep that it calls for. A failure of the upkeep never fails the call, so this works
   * on a replica too.
   */
  private async readState({ withPlainValue = false } = {}): Promise<StringState> {
    const { connection, stored } = this;
    const state = await stored.readState({ withPlainValue });
    if (state.otherKind) throw wrongType(stored.key, state.otherKind, 'string');
    if (state.form === 'chunked') await stored.bringIntoStep(state).catch(() => undefined);
    this.sweepStoreIfDue();
    // Only reads of the value free chunks that were left behind. A write frees them with its commit.
    if (withPlainValue) stored.sweep(state).catch(() => undefined);
    if (state.form === 'plain' && !this.options.createAs) {
      await rolloutOfSiblings(connection, stored.key).reportOldForm('string');
    }
    return state;
  }
}
