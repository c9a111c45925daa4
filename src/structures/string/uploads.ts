import type { Bytes } from '../../redis/bytes';
import { perClient } from '../../redis/client-state';
import type { Connection } from '../../redis/connection';

/** Stands for one call of `setStream`. */
export type Upload = symbol;

const uploadsOf = perClient(() => new Map<Bytes, readonly Upload[]>());

/**
 * The streams that one client is still storing at one key. Later calls do not wait for a stream, yet a later write
 * must win. So each write ends the uploads that began before it, and an upload that has been ended does not commit.
 */
export class Uploads {
  constructor(
    private readonly connection: Connection,
    private readonly key: Bytes,
  ) {}

  get underWay(): readonly Upload[] {
    return uploadsOf(this.connection).get(this.key) ?? [];
  }

  begin(): Upload {
    const upload = Symbol('upload');
    uploadsOf(this.connection).set(this.key, [...this.underWay, upload]);
    return upload;
  }

  end(ended: readonly Upload[]): void {
    const left = this.underWay.filter((upload) => !ended.includes(upload));
    if (left.length > 0) uploadsOf(this.connection).set(this.key, left);
    else uploadsOf(this.connection).delete(this.key);
  }
}
