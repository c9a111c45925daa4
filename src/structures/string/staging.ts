import { KeyshardError } from '../../errors';
import { FORMATS } from '../../layout/formats';
import { imitatesMark } from '../../layout/kinds';
import type { KeyNames } from '../../layout/names';
import { collectorOf } from '../../protocol/collector/collector';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Connection } from '../../redis/connection';
import { quoted } from '../../redis/quoting';
import { CHUNK_BYTES, chunkKey, type Chunks, freshId, IN_REDIS_FORMAT, newChunksGone } from './chunks';
import { inPieces, type Source } from './pieces';
import type { Pin } from './pin';
import * as scripts from './scripts';
import { digestOffset, PART_BYTES, type StoredParts } from './stored-parts';

/** Writes one new version beside a string's value. Its keys have a TTL of `graceMs` until a commit takes that off. */
export class Staging {
  readonly id = freshId();
  /**
   * How many chunks it has begun to write in Redis, and how many parts in a store. After a failure, these are what has
   * to be cleaned up.
   */
  chunkCount = 0;
  partCount = 0;
  private size = 0;

  constructor(
    private readonly connection: Connection,
    private readonly names: KeyNames,
    private readonly graceMs: number,
  ) {}

  async writeChunks(source: Source, pin: Pin, version = this.id): Promise<Chunks> {
    for await (const piece of inPieces(source, CHUNK_BYTES, this.label)) {
      await pin.keepAlive();
      await this.append(this.chunkCount, 0, toBytes(piece));
      this.size += piece.length;
    }
    return this.describe(IN_REDIS_FORMAT, version, CHUNK_BYTES);
  }

  /** Builds one string piece by piece, which a commit renames to the user's key. */
  async writePlain(source: Source, pin: Pin, version = this.id): Promise<Chunks> {
    for await (const piece of inPieces(source, CHUNK_BYTES, this.label)) {
      const bytes = toBytes(piece);
      if (this.size === 0 && imitatesMark(bytes, 'string')) {
        throw new KeyshardError(
          'INVALID_VALUE',
          `Nothing was written to ${this.label}: the value would pass for a fence.`,
        );
      }
      await pin.keepAlive();
      await this.append(0, this.size, bytes);
      this.size += piece.length;
    }
    return this.describe(IN_REDIS_FORMAT, version, this.size);
  }

  /** Puts the bytes in a store, and their digests in one chunk. */
  async writeToStore(parts: StoredParts, source: Source, pin: Pin, version = this.id): Promise<Chunks> {
    // A sweep removes the parts of a version whose chunk is absent, so the chunk is made first. It starts with a space,
    // so that no digest goes at offset 0. An append at offset 0 would create the chunk again after it had expired, and
    // hide that loss.
    await this.append(0, 0, ' ' as Bytes);
    for await (const piece of inPieces(source, PART_BYTES, this.label)) {
      await pin.keepAlive();
      // An empty value needs no part.
      if (piece.length === 0) break;
      const index = this.partCount;
      this.partCount++;
      const digest = await pin.during(parts.put(this.id, index, piece));
      await this.append(0, digestOffset(index), digest);
      this.size += piece.length;
    }
    return { ...this.describe(FORMATS.string, version, CHUNK_BYTES), parts: this.partCount };
  }

  private get label(): string {
    return quoted(this.names.key);
  }

  private async append(chunk: number, offset: number, piece: Bytes): Promise<void> {
    const { connection, names } = this;
    this.chunkCount = chunk + 1;
    const keys = [chunkKey(names, this.id, chunk)];
    const reply = await collectorOf(connection).withRoom(() =>
      connection.run(scripts.append, names.slot, keys, [offset, piece, this.graceMs]),
    );
    if (Number(reply) === 0) throw newChunksGone(names.key);
  }

  private describe(format: number, version: string, chunkBytes: number): Chunks {
    return { format, id: this.id, version, size: this.size, chunkBytes, count: this.chunkCount };
  }
}
