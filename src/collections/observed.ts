import { type Layout, StoredKey } from '../layout/stored-key';
import { Collection } from './collection';
import { NOT_LOADED, type NotLoaded } from './layout-cache';

/**
 * A collection for status and plans, which should change nothing. It loads the layout for each call, and does no chores.
 * Like any client, it still finishes a switch or a revert that stands in the way of a read.
 */
export class ObservedCollection extends Collection {
  override peek(): NotLoaded {
    return NOT_LOADED;
  }

  override async reload(): Promise<Layout> {
    for (;;) {
      const layout = await new StoredKey(this.connection, this.name).load();
      // A switch is over in moments, and the key cannot be read halfway through one.
      if (layout.unfinished?.phase !== 'switching') return layout;
      await super.reload();
    }
  }
}
