/** Prints what is at a URL, with no setting of any kind. */
class Get {
    public static void main(String[] url) throws Exception {
        var request = java.net.http.HttpRequest.newBuilder(java.net.URI.create(url[0])).build();
        var client = java.net.http.HttpClient.newHttpClient();
        System.out.print(client.send(request, java.net.http.HttpResponse.BodyHandlers.ofString()).body());
    }
}
