import { x86 } from 'murmurhash3js';
import type { Collection } from '../collections/collection';
import type { Element } from '../collections/placement';
import { Scan } from '../collections/scan';
import { scoreValue } from '../collections/sorted/scores';
import { KeyshardError } from '../errors';
import { quoted } from '../redis/quoting';
import type { MigrationContext } from './migration';

/** A checksum of a collection that does not depend on the order of its elements, and adds up over its parts. */
export class Fingerprint {
  count = 0;
  /** Two sums of the elements' hashes, with different seeds. They wrap around at 32 bits. */
  private readonly sums = new Uint32Array(2);

  /**
   * Computes the fingerprint by a paced scan of `collection`, and gives each page to `onPage`. Throws if the scan had
   * to start again, since it may then have counted elements twice.
   */
  static async of(
    { pacer, checkpoint }: MigrationContext,
    collection: Collection,
    onPage?: (page: Element[]) => Promise<unknown>,
  ): Promise<Fingerprint> {
    const fingerprint = new Fingerprint();
    const scan = new Scan(collection);
    for await (const page of scan.pages()) {
      await pacer.untilDue(page.length, checkpoint);
      await onPage?.(page);
      for (const [field, value] of page) {
        // One score can have two spellings.
        const canonical = collection.type.name === 'zset' ? scoreValue(value) : value;
        fingerprint.add(`${field.length} ${field}${canonical}`);
      }
    }
    if (!scan.hasStartedAgain) return fingerprint;
    throw new KeyshardError(
      'UNAVAILABLE',
      `${quoted(collection.name)} moved, or Redis restarted, while it was being checksummed. Run this again.`,
    );
  }

  include({ count, sums }: Fingerprint): void {
    this.count += count;
    for (const [at, part] of sums.entries()) this.sums[at]! += part;
  }

  /** The form that is stored in the journal. It starts with the count of elements. */
  toString(): string {
    return `${this.count} ${this.sums.join(' ')}`;
  }

  private add(element: string): void {
    this.count++;
    this.sums[0]! += x86.hash32(element, 1);
    this.sums[1]! += x86.hash32(element, 2);
  }
}
