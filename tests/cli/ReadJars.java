import java.io.FileInputStream;
import java.util.jar.JarEntry;
import java.util.jar.JarInputStream;

/** Streams each jar, which checks its CRCs, and prints the manifest's size for every entry. */
public class ReadJars {
    public static void main(String[] files) throws Exception {
        for (String file : files) {
            try (JarInputStream jar = new JarInputStream(new FileInputStream(file))) {
                for (JarEntry entry; (entry = jar.getNextJarEntry()) != null; ) {
                    jar.readAllBytes();
                    if (!entry.getName().startsWith("META-INF/")) {
                        var attributes = jar.getManifest().getAttributes(entry.getName());
                        System.out.println(attributes.getValue("Size"));
                    }
                }
            }
        }
    }
}
