import { Readable } from 'node:stream';
import { describe, invalidArgument, onlyKnownOptions, wholeNumber } from '../arguments';
import { hasCode, KeyshardError } from '../errors';
import { toBuffer } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import { explained } from '../redis/failures';
import { toChunked, toPlain } from './chunked/conversion';
import { DEFAULT_GRACE_MS, type Look, type Source, type Staged, StoredString } from './chunked/stored-string';
import { type Codec, string } from './codecs';
import { type Input, Values } from './values';

export interface ChunkedStringOptions<T> {
  /** Default: strings. */
  codec?: Codec<T>;
  /** The value expires this long after `set`. */
  ttlMs?: number;
  /** The form of a new value. Default 'chunked'; choose 'plain' while old code still reads it. */
  createAs?: 'chunked' | 'plain';
  /** How long the chunks of a writer or a reader that has died stay. Default 60,000. */
  graceMs?: number;
}

export interface Versioned<T> {
  value: T | null;
  /** Null if there is no value, or if it is still a plain string. */
  version: string | null;
}

async function* asBytes(source: Iterable<unknown> | AsyncIterable<unknown>): AsyncGenerator<Uint8Array> {
  for await (const piece of source) {
    if (typeof piece !== 'string' && !(piece instanceof Uint8Array))
      throw invalidArgument(`A stream must give strings or bytes, not ${describe(piece)}.`);
    yield typeof piece === 'string' ? Buffer.from(piece) : piece;
  }
}

/** A big string as versioned chunks behind a small pointer. A reader gets one whole version, never a mix. */
export class ChunkedString<T = string> {
  private readonly stored: StoredString;
  private readonly codec: Values<T>;

  constructor(
    client: RedisClient,
    key: string | Buffer,
    private readonly options: ChunkedStringOptions<T> = {},
  ) {
    onlyKnownOptions('ChunkedString', options, ['codec', 'ttlMs', 'createAs', 'graceMs']);
    if (![undefined, 'chunked', 'plain'].includes(options.createAs))
      throw invalidArgument(`createAs must be 'chunked' or 'plain'.`);
    if (options.ttlMs !== undefined) wholeNumber('ttlMs', options.ttlMs, 1, 1e12);
    const connection = Connection.of(client);
    this.stored = new StoredString(
      connection,
      connection.fullKey(key),
      wholeNumber('graceMs', options.graceMs ?? DEFAULT_GRACE_MS, 30, 1e9),
    );
    this.codec = new Values(options.codec ?? (string() as Codec<T>), this.stored.key);
  }

  async get(): Promise<T | null> {
    return (await this.getIfChanged(null))!.value;
  }

  /** Undefined, after one small read, if `version` is still the present one. */
  getIfChanged(version: string | null): Promise<Versioned<T> | undefined> {
    return explained(this.stored.key, 'read', async () => {
      // The first try writes nothing. Later ones pin their version, so that a busy writer cannot starve them.
      for (let lost: string | undefined; ;) {
        const { form, chunks, plainValue } = await this.look(true);
        if (form !== 'chunked')
          return { value: await this.codec.decodeOrNull(plainValue ?? null), version: null };
        if (chunks!.version === version) return undefined;
        const unpin = lost === undefined ? undefined : await this.stored.pinForReading(chunks!);
        try {
          const pieces: Buffer[] = [];
          for await (const piece of this.stored.read(chunks!)) pieces.push(piece);
          return { value: await this.codec.decodeBuffer(Buffer.concat(pieces)), version: chunks!.version };
        } catch (error) {
          if (!hasCode(error, 'VERSION_GONE') || lost === chunks!.id) throw error;
          lost = chunks!.id;
        } finally {
          unpin?.();
        }
      }
    });
  }

  version(): Promise<string | null> {
    return explained(this.stored.key, 'read', () =>
      this.look().then(({ form, chunks }) => (form === 'chunked' ? chunks!.version : null)),
    );
  }

  strlen(): Promise<number> {
    return explained(this.stored.key, 'read', async () => (await this.look()).size);
  }

  /** The stored bytes of one version, however slowly they are read, unless its TTL ends first. Null if there is no value. */
  getStream(): Promise<Readable | null> {
    return explained(this.stored.key, 'read', async () => {
      for (;;) {
        const { form, chunks, plainValue } = await this.look(true);
        if (form !== 'chunked')
          return plainValue === undefined
            ? null
            : Readable.from([toBuffer(plainValue)], { objectMode: false });
        const unpin = await this.stored.pinForReading(chunks!);
        // The pin holds only if the version was still there when it was set.
        const now = await this.look().catch((error: unknown) => (unpin(), Promise.reject(error as Error)));
        if (now.form === 'chunked' && now.chunks!.id === chunks!.id)
          return Readable.from(this.stored.read(chunks!), { objectMode: false }).once('close', unpin);
        unpin();
      }
    });
  }

  /** Replaces the value and its TTL in one step. A plain string stays plain. */
  async set(value: Input<T>, options?: { ttlMs?: number }): Promise<'OK'> {
    return this.write([await this.codec.encodeBuffer(value)], options);
  }

  /** As `set`, from a stream of bytes or text that the codec does not see. */
  async setStream(
    source: Iterable<string | Uint8Array> | AsyncIterable<string | Uint8Array>,
    options?: { ttlMs?: number },
  ): Promise<'OK'> {
    // It is read only after some round trips, and an error with no listener would end the process.
    if (source instanceof Readable) source.on('error', () => undefined);
    try {
      return await this.write(asBytes(source), options);
    } finally {
      if (source instanceof Readable) source.destroy();
    }
  }

  /** Resolves to whether there was a value. */
  delete(): Promise<boolean> {
    return explained(
      this.stored.key,
      'write',
      async () => (await this.replace({ keys: [], outcome: 'NOTHING' })).form !== 'none',
    );
  }

  private write(source: Source, options: { ttlMs?: number } = {}): Promise<'OK'> {
    onlyKnownOptions('set', options, ['ttlMs']);
    const ttlMs =
      options.ttlMs === undefined ? this.options.ttlMs : wholeNumber('ttlMs', options.ttlMs, 1, 1e12);
    return explained(this.stored.key, 'write', async () => {
      const { form } = await this.look();
      const asPlain = form === 'plain' || (form === 'none' && this.options.createAs === 'plain');
      await this.stored.stage(source, asPlain, undefined, async (staged) => {
        const { form: replaced } = await this.replace(staged, ttlMs);
        // A migration that has overtaken this write, up or down, must not be undone by it.
        if (asPlain && replaced === 'chunked') await toChunked(this.stored);
        if (!asPlain && replaced === 'plain') await toPlain(this.stored);
      });
      return 'OK' as const;
    });
  }

  /** Resolves to what was replaced. */
  private async replace(staged: Staged, ttlMs?: number): Promise<Look> {
    for (;;) {
      const look = await this.look();
      if (await this.stored.commit(look, staged, ttlMs)) return look;
    }
  }

  private async look(withPlainValue = false): Promise<Look> {
    const look = await this.stored.look(withPlainValue);
    if (look.otherType)
      throw new KeyshardError(
        'WRONG_TYPE',
        `WRONGTYPE ${this.stored.label} holds a ${look.otherType}, not a string. Check the key name.`,
      );
    if (withPlainValue) this.stored.sweep(look).catch(() => undefined);
    return look;
  }
}
