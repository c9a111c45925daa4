import { LRUCache } from 'lru-cache';
import type { Bytes } from '../../redis/bytes';
import { isTransient } from '../../redis/failures';
import { atMost } from '../../waiting';
import { type Appointment, memberOf, nextLook, type Subject } from './entries';
import type { KeyIndex } from './key-index';
import { LINGER_MS } from './looks';
import { isDenial, type Setbacks } from './setbacks';

/** A key in use is listed again this often, which shows that it is in use, and mends an index that was evicted. */
const RELIST_MS = 3_600_000;
/** The index may be on another node than the key, and a call must not fail with that node. */
const LISTING_WAIT_MS = 250;
const MOST_REMEMBERED = 10_000;

/** What a client last knew of a key that it has listed. */
interface Sighting {
  /** Differs when the key has been made anew. */
  readonly life: string;
  readonly deadline: number | null;
}

/** Keeps the index true to what one client makes and sees. None of its methods rejects. */
export class Lister {
  /** The collector's own looks see to their entries, so on its connection nothing is listed. */
  isOff = false;
  private readonly sightings = new LRUCache<Bytes, Sighting>({
    maxSize: MOST_REMEMBERED,
    sizeCalculation: () => 1,
    ttl: RELIST_MS,
  });
  /** Entries that could not be written, by their member. */
  private readonly unwritten = new Map<Bytes, () => Promise<unknown>>();

  constructor(
    private readonly index: KeyIndex,
    private readonly setbacks: Setbacks,
  ) {}

  /** For a key that exists. It writes only if the entry may be missing, or may have to come nearer. */
  noteAlive(subject: Subject, sighting: Sighting): Promise<void> | undefined {
    if (this.setbacks.isPaused) return undefined;
    const member = memberOf(subject);
    const before = this.sightings.get(member);
    const { life, deadline } = sighting;
    const isKnown = before?.life === life;
    const hasLostTtl = isKnown && deadline === null && before.deadline !== null;
    const isListed = isKnown && !hasLostTtl && (deadline ?? Infinity) >= (before.deadline ?? Infinity);
    this.sightings.set(member, sighting, { noUpdateTTL: isListed });
    return isListed ? undefined : this.list(subject, nextLook(deadline, this.index.now), hasLostTtl);
  }

  /** For a key of which nothing is left, so that its entry goes soon. */
  noteGone(subject: Subject): Promise<void> {
    this.sightings.delete(memberOf(subject));
    return this.list(subject, { at: this.index.now + LINGER_MS, reason: 'gone' });
  }

  hasSeen(subject: Subject): boolean {
    return this.sightings.has(memberOf(subject));
  }

  /** As `write`, for a call: it does not wait long. */
  list(subject: Subject, appointment: Appointment, replaces = false): Promise<void> {
    return withinACall(this.write(subject, appointment, replaces));
  }

  /** Resolves to the list, if the entry was written. */
  async write(subject: Subject, appointment: Appointment, replaces: boolean): Promise<Bytes | undefined> {
    if (this.isOff) return undefined;
    const member = memberOf(subject);
    this.unwritten.delete(member);
    try {
      return await this.index.put(subject, appointment, replaces);
    } catch (error) {
      if (isTransient(error) && this.unwritten.size < MOST_REMEMBERED) {
        this.unwritten.set(member, () => this.write(subject, appointment, replaces));
      }
      this.setbacks.note(error);
      // Whoever writes a key that it cannot list leaves garbage, where a reader does no harm.
      if (replaces && isDenial(error)) this.setbacks.warn(error);
      return undefined;
    }
  }

  retryUnwritten(): void {
    for (const write of [...this.unwritten.values()]) void write();
  }
}

export function withinACall(listing: Promise<unknown>): Promise<void> {
  return atMost(LISTING_WAIT_MS, listing);
}
