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
import { perClient, perDatabase } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';
import { explained } from '../../redis/failures';
import { inTurn, type Manner, READ, WRITE } from '../../execute/turns';
import { type Codec, string } from '../codecs';
import { type Input, observed, Values } from '../values';
import { placeOf, type ValuePlace } from './chunks';
import type { Source } from './pieces';
import { formOfNewString, rolloutOfSiblings } from './siblings';
import { checkStore, type ValueStore } from './stored-parts';
import { DEFAULT_GRACE_MS, type Staged, StoredString, type StringState } from './stored-string';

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

/** The streams that a client is still storing, oldest first. One that a later write has overtaken is taken out. */
const uploadsOf = perClient(() => new Map<Bytes, object[]>());

const SWEEP_EVERY_MS = 10_000;
const sweptTemplates = perDatabase(() => new LRUCache<Bytes, true>({ max: 1000, ttl: SWEEP_EVERY_MS }));

/** A big string as versioned chunks behind a small pointer. A reader gets one whole version, never a mix. */
export class ChunkedString<T = string> {
  private readonly connection: Connection;
  private readonly stored: StoredString;
  private readonly codec: Values<T>;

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
    if (options.ttlMs !== undefined) wholeNumber('ttlMs', options.ttlMs, 1, 1e12);
    const connection = (this.connection = connectionOf(client));
    this.stored = new StoredString(
      connection,
      connection.fullKey(key),
      wholeNumber('graceMs', options.graceMs ?? DEFAULT_GRACE_MS, 30, 1e9),
      options.store,
    );
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.stored.key);
  }

  async get(): Promise<T | null> {
    return (await this.getIfChanged(null))!.value;
  }

  /** Undefined, after one small read, if `version` is still the present one. */
  getIfChanged(version: string | null): Promise<Versioned<T> | undefined> {
    return this.inTurn(READ, async () => {
      // The first try writes nothing. Later ones pin their version, so that a busy writer cannot starve them.
      for (let lost: string | undefined; ;) {
        const { form, chunks, plainValue } = await this.readState(true);
        if (form !== 'chunked') {
          return { value: await this.codec.decodeOrNull(plainValue ?? null), version: null };
        }
        if (chunks!.version === version) return undefined;
        const pinned = lost === undefined ? undefined : await this.stored.pinForReading(chunks!);
        try {
          const pieces: Buffer[] = [];
          for await (const piece of pinned?.pieces() ?? this.stored.read(chunks!)) pieces.push(piece);
          return { value: await this.codec.decodeBuffer(Buffer.concat(pieces)), version: chunks!.version };
        } catch (error) {
          if (!hasCode(error, 'VERSION_GONE') || lost === chunks!.id) throw error;
          lost = chunks!.id;
        } finally {
          pinned?.release();
        }
      }
    });
  }

  version(): Promise<string | null> {
    return this.inTurn(READ, () =>
      this.readState().then(({ form, chunks }) => (form === 'chunked' ? chunks!.version : null)),
    );
  }

  strlen(): Promise<number> {
    return this.inTurn(READ, async () => (await this.readState()).size);
  }

  /** The stored bytes of one version, which stays while they are read. Null if there is no value. */
  getStream(): Promise<Readable | null> {
    return this.inTurn(READ, async () => {
      for (;;) {
        const { form, chunks, plainValue } = await this.readState(true);
        if (form !== 'chunked') {
          return plainValue === undefined
            ? null
            : Readable.from([toBuffer(plainValue)], { objectMode: false });
        }
        const pinned = await this.stored.pinForReading(chunks!);
        // The pin holds only if the version was still there when it was set.
        const now = await this.readState().catch(
          (error: unknown) => (pinned.release(), Promise.reject(error as Error)),
        );
        if (now.form === 'chunked' && now.chunks!.id === chunks!.id) {
          return Readable.from(pinned.pieces(), { objectMode: false }).once('close', () => pinned.release());
        }
        pinned.release();
      }
    });
  }

  /** Replaces the value and its TTL in one step. A plain string stays plain. */
  async set(value: Input<T>, options?: { ttlMs?: number }): Promise<'OK'> {
    const [ttlMs, encoded] = [this.ttlFrom(options), observed(this.codec.encodeBuffer(value))];
    const earlier = this.uploads;
    await this.inTurn(WRITE, async () => {
      const source = [await encoded];
      await collectorOf(this.connection).withRoom(async () =>
        this.stage(source, await this.readState(), (staged) => this.commit(staged, ttlMs)),
      );
      this.endUploads(earlier);
    });
    return 'OK';
  }

  /** As `set`, from bytes or text that the codec does not see. Later calls do not wait for it, and a later write wins. */
  async setStream(
    source: Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>,
    options?: { ttlMs?: number },
  ): Promise<'OK'> {
    // It is read only after some round trips, and an error with no listener would end the process.
    if (source instanceof Readable) source.on('error', () => undefined);
    const [upload, earlier] = [{}, this.uploads];
    uploadsOf(this.connection).set(this.stored.key, [...earlier, upload]);
    try {
      const ttlMs = this.ttlFrom(options);
      if (!(Symbol.iterator in Object(source) || Symbol.asyncIterator in Object(source))) {
        throw invalidArgument(`setStream takes a stream or another iterable, not ${describe(source)}.`);
      }
      const commit = (staged: Staged): Promise<void> =>
        this.inTurn(WRITE, async () => {
          if (this.uploads.includes(upload)) await this.commit(staged, ttlMs);
          this.endUploads(earlier);
        });
      const state = await this.inTurn(READ, () => this.readState());
      await explained(this.stored.key, 'write', () => this.stage(asBytes(source), state, commit));
      return 'OK';
    } finally {
      this.endUploads([upload]);
      if (source instanceof Readable) source.destroy();
    }
  }

  /** Resolves to whether there was a value. */
  delete(): Promise<boolean> {
    const earlier = this.uploads;
    return this.inTurn(WRITE, async () => {
      let state = await this.readState();
      while (!(await this.stored.commit(state, 'NOTHING'))) state = await this.readState();
      this.endUploads(earlier);
      return state.form !== 'none';
    });
  }

  /** Removes from the store what keys like this one no longer need, and resolves to the number of parts. Use does that too. */
  async sweep(): Promise<number> {
    const { key, parts } = this.stored;
    if (!parts) throw invalidArgument('sweep needs the option `store`.');
    return explained(key, 'read', () => this.stored.sweepStore(parts.allBuckets));
  }

  private sweepIfDue(): void {
    const [swept, template] = [sweptTemplates(this.connection), this.stored.parts!.template];
    if (swept.has(template)) return;
    swept.set(template, true, { ttl: Math.min(SWEEP_EVERY_MS, this.options.graceMs ?? Infinity) });
    void this.stored.sweepUnasked(this.stored.parts!.allBuckets);
  }

  private get uploads(): object[] {
    return uploadsOf(this.connection).get(this.stored.key) ?? [];
  }

  private endUploads(ended: object[]): void {
    const left = this.uploads.filter((upload) => !ended.includes(upload));
    if (left.length > 0) uploadsOf(this.connection).set(this.stored.key, left);
    else uploadsOf(this.connection).delete(this.stored.key);
  }

  private ttlFrom(options: { ttlMs?: number } = {}): number | undefined {
    onlyKnownOptions('set', options, ['ttlMs']);
    return options.ttlMs === undefined ? this.options.ttlMs : wholeNumber('ttlMs', options.ttlMs, 1, 1e12);
  }

  private inTurn<Result>(manner: Manner, work: () => Promise<Result>): Promise<Result> {
    const { key } = this.stored;
    collectorOf(this.connection).noteCall(key);
    return inTurn(this.connection, key, manner, () =>
      explained(key, manner.writes ? 'write' : 'read', () => onceNameIsFree(this.connection, key, work)),
    );
  }

  private async stage(
    source: Source,
    state: StringState,
    use: (staged: Staged) => Promise<void>,
  ): Promise<void> {
    await this.stored.stage(source, await this.placeFor(state), undefined, use);
  }

  private async placeFor(state: StringState): Promise<ValuePlace> {
    if (await this.needsPlain(state)) return 'plain';
    return state.form === 'chunked' ? placeOf(state.chunks!) : this.options.store ? 'store' : 'chunks';
  }

  private async needsPlain({ form, isMerging }: StringState): Promise<boolean> {
    if (form !== 'none') return form === 'plain' || isMerging;
    const { createAs } = this.options;
    return createAs
      ? createAs === 'plain'
      : (await formOfNewString(this.connection, this.stored.key)) !== 'new';
  }

  /** Only a migration changes a key's form. A write that one has overtaken is staged again, in the other form. */
  private async commit(staged: Staged, ttlMs: number | undefined): Promise<void> {
    for (;;) {
      const state = await this.readState();
      if ((await this.placeFor(state)) !== staged.place) {
        return this.stage(this.stored.read(staged.chunks), state, (again) => this.commit(again, ttlMs));
      }
      if (await this.stored.commit(state, staged, ttlMs)) return;
    }
  }

  private async readState(withPlainValue = false): Promise<StringState> {
    const { connection, stored } = this;
    const state = await stored.readState(withPlainValue);
    if (state.otherKind) throw wrongType(stored.key, state.otherKind, 'string');
    if (state.form === 'chunked') await stored.bringIntoStep(state).catch(() => undefined);
    if (stored.parts) this.sweepIfDue();
    if (withPlainValue) stored.sweep(state).catch(() => undefined);
    if (state.form === 'plain' && !this.options.createAs) {
      await rolloutOfSiblings(connection, stored.key).reportOldForm('string');
    }
    return state;
  }
}
