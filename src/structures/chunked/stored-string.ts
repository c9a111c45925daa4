import { randomBytes } from 'node:crypto';
import { KeyshardError } from '../../errors';
import { formatBytes } from '../../format';
import { assertKnownFormat, FORMAT } from '../../layout/manifest';
import { KeyNames } from '../../layout/names';
import { type Bytes, NO_BYTES, toBuffer, toBytes } from '../../redis/bytes';
import type { Arg } from '../../redis/command';
import type { Connection } from '../../redis/connection';
import { quoted } from '../../redis/quoting';
import type { Script } from '../../redis/script';
import * as scripts from './scripts';

/** With this size, the old and new chunks of the longest string fit in the arguments of one script. */
export const CHUNK_BYTES = 300_000;
export const MAX_STRING_BYTES = 512 * 1024 * 1024;
export const DEFAULT_GRACE_MS = 60_000;

/** One version of the value. Its chunks never change. */
export interface Chunks {
  readonly format: number;
  /** Names the chunks. */
  readonly id: string;
  /** Stays the same when only the chunking changes. */
  readonly version: string;
  readonly size: number;
  readonly chunkBytes: number;
  readonly count: number;
}

export interface Look {
  readonly form: 'none' | 'plain' | 'chunked';
  /** The key's chunks; if it is not chunked, those that a raw DEL or SET has left behind. */
  readonly chunks?: Chunks;
  readonly size: number;
  readonly plainValue?: Bytes;
  /** What a commit compares. */
  readonly expected: Arg[];
}

export type Source = Iterable<Uint8Array> | AsyncIterable<Uint8Array>;

/** New data that is in Redis under a short TTL, and not yet the key's value. */
export interface Staged {
  readonly keys: Bytes[];
  readonly outcome: Bytes | 'PLAIN' | 'NOTHING' | 'SWEEP';
}

function pointerTo(chunks: object): Bytes {
  return `${scripts.POINTER}${JSON.stringify(chunks)}` as Bytes;
}

function freshId(): string {
  return randomBytes(8).toString('hex');
}

/** Always at least one piece, and all but the last are full. */
async function* inPieces(source: Source, label: string): AsyncGenerator<Bytes> {
  let [piece, total] = [NO_BYTES, 0];
  for await (const bytes of source) {
    if ((total += bytes.length) > MAX_STRING_BYTES)
      throw new KeyshardError(
        'TOO_LARGE',
        `Nothing was written to ${label}: a value can be up to ${formatBytes(MAX_STRING_BYTES)}.`,
      );
    for (let at = 0; at < bytes.length;) {
      if (piece.length === CHUNK_BYTES) {
        yield piece;
        piece = NO_BYTES;
      }
      const taken = Math.min(CHUNK_BYTES - piece.length, bytes.length - at);
      piece = (piece + toBytes(Buffer.from(bytes.buffer, bytes.byteOffset + at, taken))) as Bytes;
      at += taken;
    }
  }
  yield piece;
}

/** The keys of one big string. They share a slot, so that a new version replaces the old in one step. */
export class StoredString {
  private readonly names: KeyNames;

  constructor(
    private readonly connection: Connection,
    readonly key: Bytes,
    private readonly graceMs = DEFAULT_GRACE_MS,
  ) {
    this.names = new KeyNames(key);
  }

  get label(): string {
    return quoted(this.key);
  }

  get registry(): Bytes {
    return this.names.companion('chunks');
  }

  chunkKeys({ id, count }: Pick<Chunks, 'id' | 'count'>): Bytes[] {
    return Array.from({ length: count }, (_, index) => this.chunkKey(id, index));
  }

  /** `otherType` is set if the key is neither a string nor chunked. */
  async look(withPlainValue = false): Promise<Look & { otherType?: string }> {
    const [form, registered, length, value] = await this.run<
      [Bytes, Bytes | null, number | null, Bytes | null]
    >(scripts.look, [], [Number(withPlainValue)]);
    const isChunked = form.startsWith(scripts.POINTER);
    const pointer = isChunked ? form : registered;
    const chunks =
      pointer === null ? undefined : (JSON.parse(pointer.slice(scripts.POINTER.length)) as Chunks);
    assertKnownFormat(chunks?.format, this.label);
    const expected = [form, registered ?? NO_BYTES];
    if (isChunked) return { form: 'chunked', chunks, size: chunks!.size, expected };
    const otherType = form === 'string' || form === 'none' ? undefined : form;
    return {
      form: form === 'string' ? 'plain' : 'none',
      chunks,
      size: Number(length),
      plainValue: value ?? undefined,
      expected,
      otherType,
    };
  }

  /** Rejects with VERSION_GONE if a chunk is missing. */
  async *read({ id, size, chunkBytes }: Chunks): AsyncGenerator<Buffer> {
    const pieceAt = async (offset: number): Promise<Buffer> => {
      const [start, length] = [
        offset % chunkBytes,
        Math.min(CHUNK_BYTES, chunkBytes - (offset % chunkBytes), size - offset),
      ];
      const piece = await this.connection.send<Bytes>(this.names.slot, 'GETRANGE', [
        this.chunkKey(id, Math.floor(offset / chunkBytes)),
        start,
        start + length - 1,
      ]);
      if (piece.length === length) return toBuffer(piece);
      throw new KeyshardError(
        'VERSION_GONE',
        `A chunk of ${this.label} is gone: it has expired or been evicted. Read it again; if that fails too, set it again.`,
      );
    };
    for (let offset = 0; offset < size;) {
      const piece = await pieceAt(offset);
      offset += piece.length;
      yield piece;
    }
  }

  /** Keeps a version from being freed when it is replaced, until the returned function is called. */
  async pinForReading({ id, count }: Chunks): Promise<() => void> {
    const reader = freshId();
    const stopRenewing = await this.keepAlive(id, () => count, reader);
    return () => {
      stopRenewing();
      this.onVersion(scripts.release, id, count, reader).catch(() => undefined);
    };
  }

  /** Writes `source` beside the value, as chunks or as one plain string. If `use` does not commit it, it expires. */
  async stage<Result>(
    source: Source,
    asPlain: boolean,
    version: string | undefined,
    use: (staged: Staged) => Promise<Result>,
  ): Promise<Result> {
    const id = freshId();
    let [count, size] = [0, 0];
    const stopRenewing = await this.keepAlive(id, () => count, '');
    try {
      for await (const piece of inPieces(source, this.label)) {
        const key = this.chunkKey(id, asPlain ? 0 : count);
        count = asPlain ? 1 : count + 1;
        const isAdded = await this.connection.run(
          scripts.append,
          this.names.slot,
          [key],
          [asPlain ? size : 0, piece, this.graceMs],
        );
        if (Number(isAdded) === 0) throw this.expired();
        size += piece.length;
      }
      const chunks: Chunks = {
        format: FORMAT,
        id,
        version: version ?? id,
        size,
        chunkBytes: CHUNK_BYTES,
        count,
      };
      return await use({ keys: this.chunkKeys(chunks), outcome: asPlain ? 'PLAIN' : pointerTo(chunks) });
    } finally {
      stopRenewing();
    }
  }

  /** False if the key has changed since `look`. */
  async commit(
    { chunks, expected }: Look,
    { keys, outcome }: Staged,
    ttl?: number | 'KEEP',
  ): Promise<boolean> {
    const old = chunks ? this.chunkKeys(chunks) : [];
    const reply = Number(
      await this.run(
        scripts.commit,
        [this.pinKey(chunks?.id ?? 'none'), ...old, ...keys],
        [...expected, old.length, ttl ?? '', outcome],
      ),
    );
    if (reply < 0) throw this.expired();
    return reply === 1;
  }

  async discard({ keys }: Staged): Promise<void> {
    await this.connection.send(this.names.slot, 'UNLINK', keys);
  }

  /** Frees the chunks that a raw DEL or SET has left behind. */
  async sweep(look: Look): Promise<void> {
    if (look.form !== 'chunked' && look.chunks) await this.commit(look, { keys: [], outcome: 'SWEEP' });
  }

  async adopt(): Promise<void> {
    const id = freshId();
    await this.run(
      scripts.adopt,
      [this.chunkKey(id, 0)],
      [pointerTo({ format: FORMAT, id, version: id, size: 'SIZE', chunkBytes: 'SIZE', count: 1 })],
    );
  }

  private async keepAlive(id: string, count: () => number, reader: string): Promise<() => void> {
    const renew = (): Promise<unknown> => this.onVersion(scripts.keepAlive, id, count(), reader);
    await renew();
    const timer = setInterval(() => void renew().catch(() => undefined), this.graceMs / 3).unref();
    return () => clearInterval(timer);
  }

  private onVersion(script: Script, id: string, count: number, reader: string): Promise<unknown> {
    const keys = [this.key, this.pinKey(id), ...this.chunkKeys({ id, count })];
    return this.connection.run(script, this.names.slot, keys, [id as Bytes, reader as Bytes, this.graceMs]);
  }

  private chunkKey(id: string, index: number): Bytes {
    return this.names.companion(`chunk.${id}.${index}`);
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
