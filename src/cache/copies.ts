import type { LocalTier } from './local-tier';
import type { Refresher } from './refresher';
import type { SharedTier } from './shared-tier';
import type { Source } from './source';

/** Everything in this process that a write makes out of date. */
export class Copies {
  readonly refreshers = new Map<string, Refresher>();

  constructor(
    private readonly local: Pick<LocalTier<unknown>, 'forget' | 'expireAll'>,
    private readonly shared: SharedTier,
    private readonly source: Source,
  ) {}

  forget(id: string): void {
    this.local.forget(id);
    this.source.forget(id);
  }

  onWrite(id: string, version: number): void {
    this.shared.sawVersion(id, version);
    this.refreshers.get(id)?.onWrite();
  }

  /** Announcements of writes may have been missed, so no local copy can be trusted. */
  onGap(): void {
    this.local.expireAll();
  }
}
